"""Text normalization in LMs, lexicons, hotwords and scoring."""

from string import ascii_lowercase
from unicodedata import normalize

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fltop.evaluation.wer import count_utterance_errors
from fltop.vocabulary.normalization import TextNormalizer, is_unspaced

LETTERS = ["<blk>", "|", *ascii_lowercase]
DOTLESS, APOSTROPHE, FULL_STOP = "\u0131", "\u2019", "\N{DEVANAGARI DANDA}"


@pytest.mark.parametrize(
    "feature", ["LM", "word list", "lexicon and LM", "hotword", "added hotword"]
)
@pytest.mark.parametrize(
    ("word", "extra_tokens", "frame_tokens", "text"),
    [
        (normalize("NFD", "café"), "é", "c a f e/é", "café"),
        ("café", "\u0301", "c a f e <blk>/\u0301", "cafe\u0301"),
        ("CAFÉ", "é", "c a f e/é", "café"),
        (
            "한a",
            "\u1112 \u1161 \u11ab \u11af",
            "\u1112 \u1161 \u11af/\u11ab a",
            normalize("NFD", "한a"),
        ),
        ("ΟΔΟΣ", "\u03bf δ ς λ", "\u03bf δ \u03bf λ/ς", "οδος"),
        ("KILİ", DOTLESS, f"k i/{DOTLESS} l i", f"k{DOTLESS}li"),
        (f"o{APOSTROPHE}de", "'", "o l/' d e", "o'de"),
        ("o'de", APOSTROPHE, f"o l/{APOSTROPHE} d e", f"o{APOSTROPHE}de"),
        ("\ufb01\u00adn", "", "f a/i n", "fin"),
    ],
)
def test_each_feature_matches_normalized_word(
    decode_text, write_unigram_lm, feature, word, extra_tokens, frame_tokens, text
):
    names = [*LETTERS, *extra_tokens.split()]
    frames = [frame.split("/") for frame in frame_tokens.split()]
    best_tokens, expected_tokens = (
        [frame[index] for frame in frames if frame[index] != "<blk>"] for index in (0, -1)
    )
    options = {
        "LM": {"lm": write_unigram_lm({word: -1})},
        "word list": {"lexicon": [word]},
        "lexicon and LM": {
            "lm": write_unigram_lm({word: -1}),
            "lexicon": {text: [[*expected_tokens, "|"]], "other": [[*best_tokens, "|"]]},
        },
        "hotword": {"hotwords": [word]},
        "added hotword": {"hotwords": [word], "lexicon": {f"a{DOTLESS}": [[*best_tokens, "|"]]}},
    }
    actual = decode_text(names, frame_tokens, **options[feature])
    assert count_utterance_errors(word, actual).errors == 0
    assert actual == text or feature in ("word list", "added hotword")


def test_turkic_case_mapping_applies_only_to_turkish_lm(decode_text, write_unigram_lm):
    names, frame_tokens = [*LETTERS, DOTLESS], f"k i/{DOTLESS} l"
    assert (
        decode_text(names, frame_tokens, write_unigram_lm({"KIL": -1, "KİL": -4, "SİS": -2}))
        == f"k{DOTLESS}l"
    )
    assert decode_text(names, f"k {DOTLESS}/i l", write_unigram_lm({"KIL": -1, "IT": -2})) == "kil"


def test_sharp_s_is_distinct_only_if_lm_and_tokens_have_it(decode_text, write_unigram_lm):
    lm = write_unigram_lm({"maße": -1, "masse": -4})
    assert decode_text([*LETTERS, "ß", "ss"], "m a ss/ß e", lm) == "maße"
    assert decode_text([*LETTERS, "ß"], "m a t/ß e", write_unigram_lm({"MASSE": -1})) == "maße"


@pytest.mark.parametrize(("before", "after"), ["¿" + FULL_STOP, "«»", "「。", "(؟", "$%", "—…"])
def test_punctuation_of_any_script_delimits_words(decode_text, write_unigram_lm, before, after):
    frame_tokens = [f"{before}/<blk>", "c", "o/a", "t", f"{after}/<blk>"]
    lm = write_unigram_lm({"cat": -1, "cot": -4})
    assert decode_text([*LETTERS, before, after], frame_tokens, lm) == f"{before}cat{after}"


def test_symbols_inside_lm_words_count_as_letters(decode_text, write_unigram_lm):
    assert decode_text([*LETTERS, "&"], "a t a/& t", write_unigram_lm({"AT&T": -1})) == "at&t"


@pytest.mark.parametrize("lexicon", [None, ["cot", "zoo", "jean"]])
def test_hotwords_are_transliterated_or_reported(decode_text, caplog, lexicon):
    hotwords = ["cat", "Zoë", "AT&T", "Søren", "Jean-Luc", "R2D2"]
    frame_tokens = "c o/a t | z o <blk>/e | s a/o r e n | j e a n | l a/u c"
    assert (
        decode_text(LETTERS, frame_tokens, None, lexicon, hotwords=hotwords)
        == "cat zoe soren jean luc"
    )
    assert [("AT&T" in record.message, "R2D2" in record.message) for record in caplog.records] == [
        (True, True)
    ]


def test_special_token_is_no_lm_word_but_can_be_hotword(decode_text, write_unigram_lm):
    names = [*LETTERS, "<s>"]
    assert (
        decode_text(names, "a t | <s>/a", write_unigram_lm({"at": -1, "s": -1, "a": -2, "sat": -2}))
        == "at a"
    )
    assert decode_text(names, "<s>/a", hotwords={"<s>": -3}) == "a"


def test_thai_hotword_matches_without_spaces(decode_text):
    assert decode_text(["<blk>", "|", *"กมาน"], "ก ม น/า ก", hotwords=["มา"]) == "กมาก"


def test_is_unspaced_classifies_scripts():
    assert all(map(is_unspaced, "你𠀀々あアーก\u0e35ກកကཀ"))
    assert not any(map(is_unspaced, "a한я1。\uff21\u0323"))


@pytest.mark.parametrize(
    ("reference", "transcript", "errors"),
    [("KIL SİS", f"k{DOTLESS}l sis", 0), ("KIL SİS", "kil sis", 1), ("IT", "it", 0), ("é", "e", 1)],
)
def test_error_count_normalizes_case_but_not_accents(reference, transcript, errors):
    assert count_utterance_errors(reference, transcript).errors == errors


@given(st.text(st.characters(max_codepoint=0x1F00, exclude_categories=["Cn"])))
def test_normalizer_maps_nfc_and_nfd_to_same_text(text):
    assert TextNormalizer()(normalize("NFD", text)) == TextNormalizer()(normalize("NFC", text))
