"""A word LM without a lexicon. tests/search compares its scores with the reference."""

import math
import pickle
import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fltop
from fltop.evaluation.wer import count_errors
from reference import BackoffLM, make_peaked_emissions

LETTERS = ["-", "|", "a", "b", "c"]
PIECES = ["<blk>", "▁a", "▁ab", "▁c", "b", "c", "bc"]


@pytest.fixture
def write_lm(tmp_path):
    def write_arpa(words, has_unknown=True, **unigrams):
        lm = BackoffLM(np.random.default_rng(0), words.split(), 1, has_unknown)
        lm.ngrams |= {(word,): (score, 0) for word, score in unigrams.items()}
        return lm.write(tmp_path / "lm.arpa")

    return write_arpa


def mix_emissions(names, first, second):
    """Return emissions that favour `first` over `second` by odds of 3 to 2."""
    return np.logaddexp(
        make_peaked_emissions(names, first, 0.999) + 0.4,
        make_peaked_emissions(names, second, 0.999),
    )


@pytest.mark.parametrize(
    ("model", "weight", "max_wer"), [("wav2vec2", 1, 8), ("parakeet", 0.2, 2.7)]
)
def test_upper_case_lm_reduces_wer_on_real_speech(data, utterances, model, weight, max_wer):
    batch, references = utterances(model, "dev-other")
    files = data / model / "tokens.txt", data / "lm/4gram.arpa.gz"
    wer_without_lm, wer_with_lm = (
        count_errors(references, [nbest[0].text for nbest in decoder.decode_batch(batch)]).percent
        for decoder in (fltop.Decoder(files[0]), fltop.Decoder(*files, lm_weight=weight))
    )
    assert wer_with_lm < max_wer < wer_without_lm


@pytest.mark.peer
@pytest.mark.parametrize("name", ["small.arpa", "small.probing.bin", "small.trie.bin"])
def test_score_equals_kenlm_for_each_lm_format(data, name):
    import kenlm

    decoder = fltop.Decoder(data / "parakeet/tokens.txt", data / "lm" / name, word_score=0.5)
    decoder, model = pickle.loads(pickle.dumps(decoder)), kenlm.Model(str(data / "lm/small.arpa"))
    frame_tokens = "▁he ▁w as ▁the re"
    (actual,) = decoder.decode(make_peaked_emissions(decoder.tokens, frame_tokens, 1))
    assert (actual.text, actual.score) == (
        "he was there",
        pytest.approx(model.score("HE WAS THERE") + 1.5, abs=1e-4),
    )


@pytest.mark.parametrize("frame_tokens", ["▁a b c", "▁ab c", "▁a bc"])
def test_each_token_segmentation_matches_lm_word(write_lm, frame_tokens):
    decoder = fltop.Decoder(PIECES, write_lm("ABC CAB", ABC=-1, **{"</s>": -2}))
    (actual,) = decoder.decode(make_peaked_emissions(PIECES, frame_tokens, 1))
    assert (actual.text, actual.score) == ("abc", pytest.approx(-3))


@pytest.mark.parametrize("has_unknown", [True, False])
def test_unknown_words_are_output_separately(write_lm, has_unknown):
    decoder = fltop.Decoder(LETTERS, write_lm("ab abc", has_unknown))
    emissions = make_peaked_emissions(LETTERS, "c a b a | b a c | a b | c - c", 0.999)
    assert decoder.decode(emissions)[0].text == "caba bac ab cc"


def test_known_word_beats_slightly_more_probable_unknown_word(write_lm):
    decoder = fltop.Decoder(LETTERS, write_lm("ab abc", ab=-2, **{"<unk>": -2}))
    emissions = mix_emissions(LETTERS, "a c", "a b")
    assert decoder.decode(emissions)[0].text == "ab"
    assert decoder.with_options(unk_score=2).decode(emissions)[0].text == "ac"


def test_cased_punctuated_model_matches_upper_case_lm(write_lm):
    names = ["<blk>", "▁A", "▁a", "b", "c", ","]
    decoder = fltop.Decoder(names, write_lm("AB ACB", AB=-1, **{"<unk>": -5}))
    assert decoder.decode(mix_emissions(names, "▁A c , ▁a c", "▁A b , ▁a b"))[0].text == "Ab, ab"


def test_most_probable_case_variant_gives_lm_score(write_lm):
    lm = write_lm("Ab ab AB", Ab=-3, ab=-1, AB=-2, **{"</s>": -1})
    assert (
        fltop.Decoder(LETTERS, lm).decode(make_peaked_emissions(LETTERS, "a b", 1))[0].score == -2
    )


@pytest.mark.parametrize(
    ("names", "words", "unit", "is_word_level"),
    [
        (LETTERS, "a ab abc", None, True),
        (LETTERS, "| a ab abc cab", None, True),
        (LETTERS, "| a b c d e f g h i j k", None, False),
        (LETTERS, "a b c", "word", True),
        (LETTERS, "a ab abc cab", "token", False),
        (PIECES, "a b c ab abc cab ba", None, True),
        (PIECES, "▁a ▁ab b ▁of ▁the ing ed", None, False),
        (["-", "a", "b"], "a b ab ba aa", "token", False),
        (["[PAD]", "##b", "a", "c"], "a c ab", None, True),
    ],
)
def test_lm_unit_is_detected_from_vocabulary(write_lm, names, words, unit, is_word_level):
    decoder = fltop.Decoder(names, write_lm(words), lm_unit=unit)
    decoder_with_word_score, emissions = (
        decoder.with_options(word_score=1),
        make_peaked_emissions(names, names[2], 1),
    )
    gain = decoder_with_word_score.decode(emissions)[0].score - decoder.decode(emissions)[0].score
    assert gain == pytest.approx(1 if is_word_level else 0)


def test_callback_word_lm_requires_lm_vocabulary():
    class UnigramCallbackLM:
        def start(self, start_with_nothing):
            return 0

        def score(self, state, index):
            return 0, [-5, -1, -9][index]

        def finish(self, state):
            return 0, 0

    decoder = fltop.Decoder(
        LETTERS, UnigramCallbackLM(), lm_unit="word", lm_vocabulary=["AC", "AB", "<unk>"]
    )
    assert decoder.decode(mix_emissions(LETTERS, "a c", "a b"))[0].text == "ab"
    with pytest.raises(ValueError, match="lm_vocabulary"):
        fltop.Decoder(LETTERS, UnigramCallbackLM(), lm_unit="word")


def test_binary_without_word_list_requires_lm_vocabulary(data, tmp_path):
    image = bytearray((data / "lm/small.probing.bin").read_bytes())
    struct.pack_into("?", image, 100, False)  # As written by `build_binary -v`.
    (tmp_path / "lm.bin").write_bytes(image[: image.rindex(b"<unk>\0")])
    files = data / "wav2vec2/tokens.txt", tmp_path / "lm.bin"
    with pytest.raises(ValueError, match="lm_vocabulary"):
        fltop.Decoder(*files)
    decoder = fltop.Decoder(*files, lm_vocabulary=["THE", "OF"])
    assert decoder.decode(mix_emissions(decoder.tokens, "T H A", "T H E"))[0].text == "THE"


@pytest.mark.parametrize(
    ("names", "words", "options", "message"),
    [
        (LETTERS, "да нет", {}, "same language"),
        (PIECES, "▁x ▁xy yz", {}, "contains only 0"),
        (["-", "a", "b"], "ab ba", {"lm_unit": "word"}, "where words end"),
        (LETTERS, "ab ba", {"unk_score": -math.inf}, "unk_score must be finite"),
    ],
)
def test_decoder_rejects_incompatible_lm_or_options(write_lm, names, words, options, message):
    with pytest.raises(ValueError, match=message):
        fltop.Decoder(names, write_lm(words), **options)


@pytest.mark.parametrize("has_unknown", [True, False])
@pytest.mark.parametrize("lm_weight", [0.5, 1, 3])
def test_confident_separator_between_unknown_words_is_kept(write_lm, has_unknown, lm_weight):
    lm = write_lm("abc cab", has_unknown, abc=-6, **{"<unk>": -7} if has_unknown else {})
    emissions = make_peaked_emissions(LETTERS, "b a | c b", 1 - 1e-9)
    emissions[2, :2] = np.log([0.1, 0.9])
    assert fltop.Decoder(LETTERS, lm, lm_weight=lm_weight).decode(emissions)[0].text == "ba cb"


def test_lexicon_word_missing_from_lm_without_unk_is_output(write_lm):
    lexicon = {word: [[*word, "|"]] for word in ("ab", "abc", "cb")}
    decoder = fltop.Decoder(LETTERS, write_lm("ab abc", has_unknown=False), lexicon)
    assert decoder.decode(make_peaked_emissions(LETTERS, "c b | a b |", 0.999))[0].text == "cb ab"
    actual = decoder.decode(make_peaked_emissions(LETTERS, "c a | a b |", 0.999), hotwords=["ca"])
    assert actual[0].text == "ca ab"


def generate_word_segmentations(text):
    """Yield each segmentation of `text` into words that splits no run of Latin letters."""
    for end in range(1, len(text) + 1):
        if end == len(text) or not text[end - 1 : end + 1].isascii():
            yield from (
                [text[:end], *suffix_words]
                for suffix_words in generate_word_segmentations(text[end:])
            )
    yield from [[]] * (not text)


@pytest.mark.parametrize("script", ["北京大", "ねこが", "กาน"])
@settings(max_examples=25)
@given(seed=st.integers(0, 2**32), log_add=st.booleans())
def test_unspaced_text_gets_best_word_segmentation(scratch_directory, script, seed, log_add):
    rng, (a, b, c) = np.random.default_rng(seed), script
    names, words = ["<blk>", a, b + c, c + a + b, "o", "k"], [a, b, c, a + b, b + c + a, "ok"]
    lm = BackoffLM(rng, words, 2)
    frame_tokens = [
        [[a], [b + c], [c + a + b], ["o", "k", a]][index] for index in rng.integers(4, size=3)
    ]
    frame_tokens = [name for names in frame_tokens for name in names]
    options = {"lm_unit": "word", "lm_weight": 1, "word_score": 0.5, "unk_score": -50}
    decoder = fltop.Decoder(
        names, lm.write(scratch_directory / "lm.arpa"), log_add=log_add, **options
    )
    [actual] = decoder.decode(make_peaked_emissions(names, " <blk> ".join(frame_tokens), 1))
    best_words = max(
        (
            candidate
            for candidate in generate_word_segmentations("".join(frame_tokens))
            if set(candidate) <= set(words)
        ),
        key=lambda candidate: lm(candidate) + 0.5 * len(candidate),
    )
    assert actual.text == "".join(frame_tokens)
    expected = lm(best_words) + 0.5 * len(best_words), lm(best_words), 0
    assert (actual.score, actual.lm_score, actual.acoustic_score) == pytest.approx(
        expected, abs=1e-3
    )


def test_lexicon_adds_no_spaces_to_unspaced_script():
    names = ["<blk>", *"北京大ok"]
    lexicon = {word: [[*word]] for word in ("北京", "大", "京", "o", "k")}
    [actual] = fltop.Decoder(names, lexicon=lexicon).decode(
        make_peaked_emissions(names, "北 京 大 o k 大")
    )
    assert actual.text == "北京大o k大"
    assert [word.text for word in actual.words] == ["北京", "大", "o", "k", "大"]
