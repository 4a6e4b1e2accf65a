"""Each tokenization scheme with each decoder feature, using tokens from real tokenizers."""

import io
import pickle
from functools import cache

import numpy as np
import pytest
import sentencepiece
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

import fltop
from fltop.options import TOKEN_SCHEMES
from fltop.vocabulary.token_formats import load_tokens
from fltop.vocabulary.tokens import SCHEMES, WORD_START
from reference import make_peaked_emissions

TEXT = ["the cat is playing now", "the dog was singing", "a cot is not a cat", "café for now"] * 9
WORDS = sorted({*" ".join(TEXT).split(), "naïve"})
SENTENCE = "the cat was playing café"


def train_hugging_face_tokenizer(model, pre_tokenizer, trainer, **options):
    tokenizer = Tokenizer(model)
    tokenizer.pre_tokenizer = pre_tokenizer
    options |= {"special_tokens": ["[PAD]"], "show_progress": False}
    tokenizer.train_from_iterator([*TEXT, "naïve"], trainer(**options))
    names = list(map(tokenizer.id_to_token, range(tokenizer.get_vocab_size())))
    return names, lambda text: tokenizer.encode(text).tokens


def train_sentencepiece(text, size, **options):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(text),
        model_writer=model,
        model_type="bpe",
        vocab_size=size,
        user_defined_symbols=["<blk>"],
        minloglevel=2,
        **options,
    )
    tokenizer = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    return tokenizer.id_to_piece(list(range(size))), lambda text: tokenizer.encode(
        text, out_type=str
    )


def rename_tokens(tokenizer, rename):
    names, encode = tokenizer
    return [rename(name) for name in names], lambda text: list(map(rename, encode(text)))


@cache
def build_tokenizer(scheme):
    whitespace = pre_tokenizers.WhitespaceSplit()
    match scheme:
        case "letters":
            names = ["<blk>", "<sp>", *sorted(set("".join(WORDS)))]
            return names, lambda text: [letter.strip() or "<sp>" for letter in text]
        case "sentencepiece":
            return train_sentencepiece([*TEXT, "naïve"], 45, character_coverage=1.0)
        case "sentencepiece with bytes":
            return train_sentencepiece(TEXT[:3], 256 + 35, byte_fallback=True)
        case "wav2letter":
            return rename_tokens(
                build_tokenizer("sentencepiece"), lambda name: name.replace(WORD_START, "_")
            )
        case "wordpiece":
            return train_hugging_face_tokenizer(
                models.WordPiece(unk_token="[PAD]"),
                whitespace,
                trainers.WordPieceTrainer,
                vocab_size=50,
            )
        case "word-end":
            options = {"end_of_word_suffix": "</w>", "vocab_size": 45}
            return train_hugging_face_tokenizer(
                models.BPE(), whitespace, trainers.BpeTrainer, **options
            )
        case "subword-nmt":
            return rename_tokens(
                build_tokenizer("word-end"),
                lambda name: f"{name}@@".replace("</w>@@", "").replace("]@@", "]"),
            )
        case "byte-level":
            pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
            options = {"initial_alphabet": pre_tokenizer.alphabet(), "vocab_size": 275}
            return train_hugging_face_tokenizer(
                models.BPE(), pre_tokenizer, trainers.BpeTrainer, **options
            )


@pytest.fixture(
    params=[
        *("letters", "sentencepiece", "sentencepiece with bytes", "wav2letter", "wordpiece"),
        *("word-end", "subword-nmt", "byte-level"),
    ]
)
def model(request):
    """The token names of a scheme, and a function that returns the emissions for a text."""
    names, encode = build_tokenizer(request.param)
    tokens = load_tokens(names)
    assert tokens.scheme.name == request.param.split()[0]
    blank = f" {names[tokens.blank]} "
    return names, lambda text: make_peaked_emissions(names, blank.join(encode(text)), 1 - 1e-6)


@pytest.mark.parametrize("lexicon", [None, WORDS], ids=["open", "word list"])
@pytest.mark.parametrize("has_lm", [False, True])
def test_decoder_gives_text_times_and_scores_for_each_scheme(
    model, write_unigram_lm, lexicon, has_lm
):
    names, make_emissions = model
    lm = write_unigram_lm(dict.fromkeys(map(str.upper, WORDS), -1)) if has_lm else None
    decoder, emissions = (
        pickle.loads(pickle.dumps(fltop.Decoder(names, lm, lexicon))),
        make_emissions(SENTENCE),
    )
    [best] = decoder.decode(emissions)
    assert (best.text, [word.text for word in best.words]) == (SENTENCE, SENTENCE.split())
    assert best.score == pytest.approx(best.lm_score, abs=0.01) == -6 * has_lm
    assert (best.words[0].start, best.words[-1].end) == (0, len(emissions))
    stream = decoder.stream()
    final = [word for frame in emissions for word in stream.feed(frame[None]).final]
    assert final and final == best.words[: len(final)] and stream.finish() == [best]


@pytest.mark.parametrize("search", ["no LM", "open", "lexicon"])
def test_hotwords_add_their_weights_for_each_scheme(model, write_unigram_lm, search):
    (names, make_emissions), known_words = model, [word for word in WORDS if word.isascii()]
    lm = write_unigram_lm(dict.fromkeys(known_words, -1)) if search == "open" else None
    decoder = fltop.Decoder(names, lm, known_words if search == "lexicon" else None)
    hotwords = {"the cat": 1, "play": 2, "naïve": 4, "playing café": 8}
    [best] = decoder.decode(make_emissions("naïve the cat playing café"), hotwords=hotwords)
    assert best.text == "naïve the cat playing café"
    assert best.score == pytest.approx(13 + best.lm_score, abs=0.01)


def test_token_scheme_option_lists_all_schemes():
    assert set(TOKEN_SCHEMES) == SCHEMES.keys()


@pytest.mark.parametrize(
    ("names", "frame_tokens", "options", "text"),
    [
        ("<blk> ▁caf <0xC3> <0xA9>", "▁caf <0xC3> <0xA9>", {}, "café"),
        ("<blk> ▁caf <0xC3> <0x0A>", "▁caf <0xC3> <0x0A> ▁caf", {}, "caf\ufffd caf"),
        ("[PAD] [UNK] play ##ing now | #", "play ##ing [UNK] # now", {}, "playing [UNK] # now"),
        ("<blk> _play ing _now", "_play ing _now", {}, "playing now"),
        ("<blk> play ing▁ now▁", "play ing▁ now▁", {}, "playing now"),
        ("<blk> ▁a ▁b ##c", "▁a ##c", {}, "a##c"),
        ("<blk> | Ġ a _UNK b c d e f g h", "Ġ a | _UNK", {}, "Ġa _UNK"),
        ("<blk> _play ing", "_play ing", {"token_scheme": "letters"}, "_playing"),
        ("<blk> | 你 好", "你 | 好", {"token_scheme": "unspaced"}, "你|好"),
        ("<blk> play now", "play now", {"token_scheme": "wordpiece"}, "play now"),
    ],
)
def test_token_names_decode_to_expected_text(decode_text, names, frame_tokens, options, text):
    assert decode_text(names.split(), frame_tokens, **options) == text


def test_icefall_bytes_are_distinguished_from_extended_latin_letters(decode_text):
    # In icefall's table, the bytes of 你 are U+018B, U+0163 and U+0145.
    byte_characters = [
        chr(code) for code in range(0x120, 0x1A7) if code < 0x132 or 0x14A < code < 0x17F
    ]
    assert decode_text(["<blk>", "▁Ƌ", "Ņ", *byte_characters], "▁Ƌ ţ Ņ") == "你"
    assert decode_text(["<blk>", "▁š", *"āčēģīķļņūž"], "▁š ī") == "šī"


@pytest.mark.parametrize(
    ("names", "frame_tokens", "text"),
    [
        ("[PAD] ##a 你 好 号", "好 你 号/好 你", "好你好你"),
        ("<blk> ▁你 ▁好 ▁号 你 好", "▁你 ▁号/▁好", "你好"),
        ("<blk> ▁a 好 号 <0xE4> <0xBD> <0xA0>", "号 <0xE4> <0xBD> <0xA0> 号/好 号", "号你好号"),
    ],
)
def test_chinese_hotword_matches_subword_tokens(decode_text, names, frame_tokens, text):
    assert decode_text(names.split(), frame_tokens, hotwords=["你好"]) == text


def test_chinese_word_lm_matches_byte_tokens(decode_text, write_unigram_lm):
    frame_tokens = "<0xE4> <0xBD> <0xA1>/<0xA0> <0xE5> <0xA5> <0xBD> 吗 <0xE4> <0xBD> <0xA1>/<0xA0>"
    names = ["<blk>", "吗", *(f"<0x{byte:02X}>" for byte in range(256))]
    assert (
        decode_text(
            names, frame_tokens, write_unigram_lm({"你好": -1, "吗": -1, "你": -1, "再见": -1})
        )
        == "你好吗你"
    )


def test_nbest_merges_byte_and_character_spellings():
    names = ["<blk>", "▁a", "é", "<0xC3>", "<0xA9>"]
    character_emissions, byte_emissions = (
        make_peaked_emissions(names, "▁a é <blk>"),
        make_peaked_emissions(names, "▁a <0xC3> <0xA9>"),
    )
    texts = [
        hypothesis.text
        for hypothesis in fltop.Decoder(names, nbest=9).decode(
            np.logaddexp(character_emissions, byte_emissions)
        )
    ]
    assert texts.count("aé") == 1


@pytest.mark.parametrize(
    ("names", "frame_tokens", "words"),
    [
        ("<blk> ▁a 好 <0xE4> <0xBD> <0xA0>", "▁a <0xE4> <0xBD> <0xA0> 好", ["a", "你", "好"]),
        ("<blk> 好 <0xE4> <0xBD> <0xA0>", "好 <0xE4> <0xBD> <0xA0>", ["好", "你"]),
        ("<blk> | ด ี ม า", "ด ี | ม า", ["ดี", "มา"]),
        ("<blk> ด ี ม า", "ด ี ม า", ["ดี", "ม", "า"]),
    ],
)
def test_word_spans_never_split_a_character(names, frame_tokens, words):
    [best] = fltop.Decoder(names.split()).decode(make_peaked_emissions(names.split(), frame_tokens))
    assert [word.text for word in best.words] == words


@pytest.mark.parametrize("spoken", [SENTENCE, "the cat for now was playing café"])
def test_align_text_gives_times_of_decoder_for_each_scheme(model, spoken):
    names, make_emissions = model
    decoder, emissions = fltop.Decoder(names), make_emissions(spoken)
    expected = [
        word for word in decoder.decode(emissions)[0].words if word.text in SENTENCE.split()
    ]
    actual = decoder.align_text(emissions, "The cat was playing: 1 CAFÉ!").words
    del actual[4]
    assert [(word.start, word.end) for word in actual] == [(w.start, w.end) for w in expected]
    assert min(word.confidence for word in actual) > 0.99
