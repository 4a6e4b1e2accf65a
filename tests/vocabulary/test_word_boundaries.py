"""Where a word may begin: tags, unmarked first pieces, and the marks of ideographs."""

import numpy as np
import pytest

import fltop
from fltop.vocabulary.tokens import _ICEFALL_BYTES
from reference import make_peaked_emissions

SENSE_VOICE = ["<unk>", "<s>", "</s>", "<|en|>", "<|SAD|>", "<|NEUTRAL|>"]
SENSE_VOICE += ["he", "the", "▁the", "▁cat", "▁sat", "re", "▁", "你"]
ENGLISH_WORDS = ["the", "he", "cat", "sat", "re"]
CHINESE_WORDS = ["東京", "都", "ok"]
BYTE_CHARACTERS = {byte: name for name, byte in _ICEFALL_BYTES.items()}


def encode_icefall_bytes(character):
    return " ".join(BYTE_CHARACTERS[byte] for byte in f" {character}".encode())


def encode_fallback_bytes(character):
    return " ".join(["▁", *(f"<0x{byte:02X}>" for byte in character.encode())])


# For each vocabulary: the tokens of an ideograph, those of "ok", and the tokens that it also has.
CHINESE_SCHEMES = {
    "paraformer": (str, "o@@ k", ["<s>", "</s>"]),
    "wenet": (str, "▁o k", ["▁", "<sos/eos>"]),
    "wordpiece": (str, "o ##k", ["[CLS]"]),
    "icefall": ("▁{}".format, "▁o k", []),
    "icefall with separate marks": ("▁ {}".format, "▁o k", []),
    "icefall bytes": (encode_icefall_bytes, "▁o k", BYTE_CHARACTERS.values()),
    "byte fallback": (encode_fallback_bytes, "▁o k", []),
}


@pytest.fixture(params=CHINESE_SCHEMES)
def chinese_model(request):
    """Token names, and emissions for 東京都 ok in which 亰 is a little more probable than 京."""
    encode, latin, other_names = CHINESE_SCHEMES[request.param]
    correct, incorrect = (" ".join([*map(encode, text), latin]) for text in ("東京都", "東亰都"))
    names = ["<blk>", *sorted({*correct.split(), *incorrect.split(), *other_names})]
    emissions = [make_peaked_emissions(names, text, 1 - 1e-6) for text in (correct, incorrect)]
    return names, np.logaddexp(emissions[0], emissions[1] + 0.4)


def remove_latin_spaces(text):
    return text.replace(" ok", "ok")


def test_marks_of_ideographs_are_not_output(chinese_model):
    names, emissions = chinese_model
    decoder = fltop.Decoder(names, nbest=5)
    hypotheses = decoder.decode(emissions)
    assert [hypothesis.text for hypothesis in hypotheses[:2]] == ["東亰都 ok", "東京都 ok"]
    assert [word.text for word in hypotheses[0].words] == [*"東亰都", "ok"]
    stream = decoder.stream()
    stream.feed(emissions)
    assert stream.finish() == hypotheses


@pytest.mark.parametrize("words", [CHINESE_WORDS, [*"東京都", "ok"]], ids=["words", "characters"])
def test_lm_spans_marks_of_ideographs(chinese_model, write_unigram_lm, words):
    names, emissions = chinese_model
    lm = write_unigram_lm(dict.fromkeys(words, -1))
    [best] = fltop.Decoder(names, lm, lm_weight=1).decode(emissions)
    assert best.text == "東京都 ok"
    assert best.lm_score == pytest.approx(-1 - len(words))


def test_word_list_spans_marks_of_ideographs(chinese_model):
    names, emissions = chinese_model
    [best] = fltop.Decoder(names, lexicon=CHINESE_WORDS).decode(emissions)
    assert (best.text, [word.text for word in best.words]) == ("東京都ok", CHINESE_WORDS)


@pytest.mark.parametrize("lexicon", [None, ["東", "亰", "都", "ok"]])
@pytest.mark.parametrize("hotword", ["東京", "東 京", "京都 ok"])
def test_hotword_spans_marks_of_ideographs(chinese_model, hotword, lexicon):
    names, emissions = chinese_model
    [best] = fltop.Decoder(names, lexicon=lexicon).decode(emissions, hotwords={hotword: 3})
    assert remove_latin_spaces(best.text) == "東京都ok"
    assert best.score - best.acoustic_score == pytest.approx(3)


@pytest.mark.parametrize("names", ["<blk> ▁c c a o t 你", "<blk> | c a o t 你", "<blk> c a o t 你"])
def test_latin_hotword_matches_next_to_ideographs(decode_text, names):
    assert decode_text(names.split(), "你 c o/a t 你", hotwords=["cat"]) == "你cat你"


def test_space_of_a_character_model_stays_between_ideographs(decode_text):
    assert decode_text(["<blk>", "|", "你", "好"], "你 | 好") == "你 好"


def test_nbest_has_no_texts_that_differ_only_in_marks_of_ideographs():
    names = ["<blk>", "▁你", "▁好", "好"]
    emissions = np.logaddexp(*(make_peaked_emissions(names, f"▁你 {name}") for name in names[2:]))
    texts = [hypothesis.text for hypothesis in fltop.Decoder(names, nbest=5).decode(emissions)]
    assert texts.count("你好") == 1


def test_character_lexicon_is_resegmented_for_marked_ideographs(decode_text):
    lexicon = {"東京": [["東", "京"]], "都": [["都"]]}
    assert decode_text(["<blk>", "▁東", "▁京", "▁都"], "▁東 ▁京 ▁都", None, lexicon) == "東京都"


@pytest.mark.parametrize("lexicon", [None, ENGLISH_WORDS])
@pytest.mark.parametrize("bias", ["lm", "hotword"])
def test_tags_are_no_part_of_a_word(write_unigram_lm, lexicon, bias):
    emissions = np.logaddexp(
        make_peaked_emissions(SENSE_VOICE, "<|en|> <|SAD|> he ▁cat ▁sat </s>", 1 - 1e-6) + 0.4,
        make_peaked_emissions(SENSE_VOICE, "<|en|> <|NEUTRAL|> the ▁cat ▁sat </s>", 1 - 1e-6),
    )
    scores = dict.fromkeys(ENGLISH_WORDS, -3) | {"the": -1}
    options = {"lm": write_unigram_lm(scores)} if bias == "lm" else {"hotwords": {"the cat": 2}}
    decoder = fltop.Decoder(SENSE_VOICE, lexicon=lexicon, blank=0, **options)
    [best] = decoder.decode(emissions)
    assert (best.text, best.tokens[:2]) == ("the cat sat", [3, 4])
    assert [(word.start, word.end) for word in best.words] == [(2, 3), (3, 4), (4, 5)]
    assert best.words[0].confidence == pytest.approx(0.4, abs=0.01)  # Whatever the emotion is.
    assert best.score - best.acoustic_score == pytest.approx(-8 if bias == "lm" else 2)
    stream = decoder.stream()
    for frame in emissions:
        stream.feed(frame[None])
    assert stream.finish() == [best]


def test_annotation_of_a_subword_model_is_a_word(decode_text):
    names = ["<blk>", "<en>", "[noise]", "<unk>", "▁a", "b"]
    assert decode_text(names, "<en> b ▁a [noise] ▁a <unk>") == "<en> b a [noise] a<unk>"


def test_tags_do_not_count_as_word_boundaries_of_a_model_without_any(decode_text):
    assert decode_text(["<blk>", "<|zh|>", "你", "好"], "<|zh|> 你 好", None, ["你好"]) == "你好"


@pytest.mark.parametrize("nbest", [1, 3])
@pytest.mark.parametrize(
    ("frame_tokens", "text"),
    [
        ("the ▁cat ▁sat", "the cat sat"),
        ("<unk> <unk> the ▁cat", "the cat"),
        ("▁cat 你 the ▁cat", "cat你the cat"),
        ("▁cat <|en|> the", "cat the"),
        ("▁the ▁the <unk> re ▁cat", "the cat"),  # Here "re" continues a word.
    ],
)
def test_word_list_allows_unmarked_piece_only_at_a_boundary(decode_text, frame_tokens, text, nbest):
    lexicon = [*ENGLISH_WORDS, "你"]
    options = {"blank": 0, "nbest": nbest, "strict_pruning": True}
    assert decode_text(SENSE_VOICE, frame_tokens, None, lexicon, **options) == text


def test_hotword_outside_word_list_may_begin_with_unmarked_piece(decode_text):
    options = {"blank": 0, "hotwords": ["there"]}
    assert decode_text(SENSE_VOICE, "the re ▁cat", None, ["cat"], **options) == "there cat"


def test_align_text_spans_marks_of_ideographs(chinese_model):
    names, emissions = chinese_model
    decoder = fltop.Decoder(names)
    actual, [expected] = decoder.align_text(emissions, "東亰都 ok"), decoder.decode(emissions)
    assert (actual.tokens, actual.words[-1].start) == (expected.tokens, expected.words[-1].start)


def test_align_text_excludes_tags_from_words():
    emissions = make_peaked_emissions(SENSE_VOICE, "<|en|> <|SAD|> the ▁cat", 1 - 1e-6)
    actual = fltop.Decoder(SENSE_VOICE, blank=0).align_text(emissions, "the cat")
    assert [(word.start, word.end) for word in actual.words] == [(2, 3), (3, 4)]
