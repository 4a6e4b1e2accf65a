"""Loading tokens in each toolkit's format, and detecting the blank and the separator."""

import json
import shutil

import numpy as np
import pytest
from tokenizers import Tokenizer, models

import fltop
from fltop.vocabulary.token_formats import load_tokens, read_tokens

DEEPSPEECH = "# One label is on each line.\n \na\n\\#\n# The file ends in a newline.\n"
SPEECHBRAIN = """'a' => 2\n' ' => 1\n"'" => 3\n'~' => 0\n====\n'blank_label' => '~'\n"""
MMS = {"eng": {"<pad>": 0, "|": 1, "a": 2}, "tur": {"<pad>": 0, "ç": 1, "|": 2}}
FAIRSEQ_NAMES = ["<s>", "<pad>", "</s>", "<unk>"]
PADDLE_OPTIONS = {"blank": "prepend", "separator": "append"}


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("name", "text", "options", "names", "blank", "separator"),
    [
        ("dict.ltr.txt", "| 94802\nE 51860\nT 38431\n", {}, [*FAIRSEQ_NAMES, *"|ET"], 0, 4),
        ("dict.eng.txt", "E 2\n| 7\n- 1\n", {}, [*FAIRSEQ_NAMES, *"E|-"], 0, 5),
        ("counts.txt", "| 1\ne 1\n", {}, [*FAIRSEQ_NAMES, *"|e"], 0, 4),
        ("units.txt", "<SPACE> 1\na 2\n", {}, ["<blk>", "<SPACE>", "a"], 0, 1),
        ("units.txt", "<unk> 1\n<space> 2\n", {}, ["<blk>", "<unk>", "<space>", "<eos>"], 0, 2),
        ("units.txt", "<blank> 0\n<unk> 1\n▁ 2\n", {}, ["<blank>", "<unk>", "▁"], 0, None),
        ("tokens.txt", "<eps> 0\n<blk> 1\na 2\n#0 3\n", {}, ["<blk>", "a"], 0, None),
        ("tokens.txt", "<eps> 0\na 1\n#0 2\n", {}, ["<eps>", "a"], 0, None),
        ("tokens.txt", "|\na\n", {"blank": "append"}, ["|", "a", "<blk>"], 2, 0),
        ("syms.txt", "<ctc> 0\n- 1\n<space> 2\n", {}, ["<ctc>", "-", "<space>"], 0, 2),
        ("alphabet.txt", DEEPSPEECH, {}, [" ", "a", "#", "<blk>"], 3, 0),
        ("alphabet.txt", DEEPSPEECH.replace("\n", " \n"), {}, [" ", "a", "#", "<blk>"], 3, 0),
        ("label_encoder.txt", SPEECHBRAIN, {}, ["~", " ", "a", "'"], 0, 1),
        ("keys.txt", "-\n|\n#\n", PADDLE_OPTIONS, ["<blk>", "-", "|", "#", "<space>"], 0, 4),
        ("en.txt", "|\n+\n=\n$\n \n", {"blank": "prepend"}, ["<blk>", *"|+=$ "], 0, 5),
        ("alphabet.json", '{"labels": [" ", "a", ""], "is_bpe": false}', {}, [" ", "a", ""], 2, 0),
        ("vocab.json", '{"[PAD]": 0, "labels": 1}', {}, ["[PAD]", "labels"], 0, None),
        ("vocab.json", json.dumps(MMS), {"language": "tur"}, ["<pad>", "ç", "|"], 0, 2),
        ("vocab.json", json.dumps({"eng": MMS["eng"]}), {}, ["<pad>", "|", "a"], 0, 1),
    ],
)
def test_load_tokens_reads_each_toolkit_format(
    write_file, newline, name, text, options, names, blank, separator
):
    tokens = load_tokens(write_file(text.replace("\n", newline), name), **options)
    assert (tokens.names, tokens.blank, tokens.separator) == (names, blank, separator)


@pytest.mark.parametrize(
    "model", [models.Unigram([("▁a", -1), ("b", -2)]), models.BPE({"b": 1, "▁a": 0}, [])]
)
def test_load_tokens_reads_hugging_face_tokenizer(tmp_path, model):
    tokenizer = Tokenizer(model)
    tokenizer.add_special_tokens(["<pad>"])
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    assert load_tokens(tmp_path / "tokenizer.json").names == ["▁a", "b", "<pad>"]


def test_load_tokens_reads_speechbrain_tokenizer(data, tmp_path):
    model = data / "toolkits/icefall-lang_bpe_500/bpe.model"
    assert load_tokens(shutil.copy(model, tmp_path / "tokenizer.ckpt")) == load_tokens(model)


def test_load_tokens_reads_real_paddleocr_tokens(data):
    tokens = load_tokens(data / "chinese-ocr/tokens.json")
    assert (tokens.blank, tokens.separator, tokens.scheme.name) == (0, 6624, "letters")


@pytest.mark.parametrize(
    ("names", "blank", "separator"),
    [
        ("blank a - _", 0, None),
        ("- a _", 0, 2),
        ("| + = $ [PAD]", 4, 0),
        ("_ a - space", 0, 3),
        ("<blk> _ ' a", 0, 1),
        ("a [SPACE] <CTC_blank>", 2, 1),
        ("[PAD] blank space ##s play", 0, None),
        ("<blk> space time and matter", 0, None),
    ],
)
def test_load_tokens_detects_blank_and_separator_by_name(names, blank, separator):
    tokens = load_tokens(names.split())
    assert (tokens.blank, tokens.separator) == (blank, separator)


@pytest.mark.parametrize(
    ("name", "text", "options", "message"),
    [
        ("tokens.txt", "a\nb\n-\nspace\n~\n", {}, "pass blank="),
        ("tokens.txt", "a\nb\n_\n", {}, "pass blank="),
        ("keys.txt", "|\n+\n=\n$\n", {"blank": "prepend"}, "separator or a literal symbol"),
        ("tokens.txt", "a\nb\n", {"blank": 2}, "blank='append'"),
        ("vocab.json", json.dumps(MMS), {}, "eng, tur; pass one of them as language="),
        ("vocab.json", json.dumps(MMS), {"language": "fra"}, "eng, tur"),
        ("label_encoder.txt", "'a' => 0\nb => 1\n", {}, "line 2"),
        ("config.yaml", "token_list:\n- a\n", {}, "pass its list of tokens"),
    ],
)
def test_ambiguous_token_file_raises_error_that_names_the_fix(
    write_file, name, text, options, message
):
    with pytest.raises(ValueError, match=message):
        load_tokens(write_file(text, name), **options)


def test_torchaudio_compatible_tokens_include_no_implied_tokens(write_file):
    assert read_tokens(write_file("| 9\nE 5\n"), torchaudio_compatible=True) == [["|"], ["E"]]


@pytest.mark.parametrize("search", ["no LM", "open", "word list", "lexicon"])
@pytest.mark.parametrize("columns", [[2, 3, 1, 2], [4, 3, 5, 4]])
def test_each_column_of_a_repeated_name_gives_its_text(write_unigram_lm, search, columns):
    names = ["<blk>", " ", "a", "b", "a", " "]
    options = {
        "open": {"lm": write_unigram_lm({"ab": -1, "a": -1, "ba": -1})},
        "word list": {"lexicon": ["ab", "a"]},
        "lexicon": {"lexicon": {"ab": [[*"ab|"]], "a": [[*"a|"]]}},
    }.get(search, {})
    decoder = fltop.Decoder(names, hotwords={"ab a": 2}, **options)
    [best] = decoder.decode(20 * np.eye(len(names), dtype=np.float32)[columns] - 20)
    assert (best.text, best.tokens) == ("ab a", columns)
    assert (best.score - best.lm_score, best.acoustic_score) == pytest.approx((2, 0), abs=1e-4)


def test_blank_may_share_its_name_with_a_character():
    decoder = fltop.Decoder(["-", "|", "a", "-"], lexicon={"a-a": [[*"a-a|"]]})
    assert decoder.decode(20 * np.eye(4, dtype=np.float32)[[2, 3, 2]])[0].text == "a-a"


@pytest.mark.parametrize("name", [" ", "\t", "\xa0", "\u3000", "\u2028", "\x0c", "\x85"])
def test_white_space_line_is_a_token(write_file, name):
    tokens = load_tokens(write_file(f"a\r\n{name}\r\nb\r\n"), **PADDLE_OPTIONS)
    assert (tokens.names, tokens.separator) == (["<blk>", "a", name, "b", "<space>"], 4)
    assert load_tokens(write_file(f"<blk> 0\n{name} 1\nb 2\n")).names == ["<blk>", name, "b"]
