"""The scripts in local/, and the files of a lang dir."""

import gzip
import lzma
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import fltop
import graphs
import k2
from fltop.cli import main
from fltop.k2 import load_graph
from fltop.vocabulary.token_formats import load_tokens

WORDS = ["A", "AN", "ANT", "TAN"]
UNIGRAMS = "".join(f"-0.7\t{word}\t-0.3\n" for word in ["<s>", "</s>", *WORDS])
HEADER = "\\data\\\nngram 1=6\nngram 2=1\n"
ARPA = f"{HEADER}\n\\1-grams:\n{UNIGRAMS}\n\\2-grams:\n-0.1\tAN ANT\n\n\\end\\\n"
LETTERS = ["a", "n", "<blank>", "t", "|"]


def run_script(command):
    graphs.run_local_script(*command.split())


def build_lang(spelling_flags):
    run_script(f"prepare_lang.py lang --words words {spelling_flags}")
    run_script("prepare_g.py lang lm.arpa G.txt")
    run_script("compile_hlg.py lang G.txt")


def save_emissions(names, tokens):
    frames = [index for name in tokens for index in (names.index(name), load_tokens(names).blank)]
    np.save("utt1.npy", 10 * np.eye(len(names), dtype=np.float32)[frames])


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("words").write_text("\n".join(WORDS))
    Path("lm.arpa").write_text(ARPA)
    Path("letters").write_text("\n".join(LETTERS))


@pytest.fixture
def decode(capsys):
    def run_decode(options=""):
        capsys.readouterr()
        main(f"decode utt1.npy --graph lang/HLG.pt {options}".split())
        return "".join(capsys.readouterr())

    return run_decode


@pytest.fixture
def letter_lang(working_directory):
    build_lang("--tokens letters")
    save_emissions(LETTERS, "an|ant||tan|a|")


@pytest.mark.parametrize("is_windows_format", [False, True])
def test_lang_dir_of_letters_has_icefall_layout_and_decodes(decode, is_windows_format):
    for path in map(Path, ["words", "lm.arpa", "letters"] if is_windows_format else []):
        path.write_text(path.read_text() + "\n\n", encoding="utf-8-sig", newline="\r\n")
    build_lang("--tokens letters")
    assert Path("lang/tokens.txt").read_text() == "<blk> 0\na 1\nn 2\nt 3\n| 4\n#0 5\n"
    assert Path("lang/lexicon.txt").read_text().startswith("A a |\nAN a n |\n")
    symbols = Path("lang/words.txt").read_text().split()[::2]
    assert symbols == ["<eps>", "<UNK>", *WORDS, "#0", "<s>", "</s>"]
    save_emissions(LETTERS, "an|ant||tan|a|")
    assert decode("--tokens letters") == "utt1 AN ANT TAN A\n"


def test_lang_dir_of_bpe_model_has_icefall_tokens_and_decodes(data, decode):
    icefall_lang = data / "toolkits/icefall-lang_bpe_500"
    build_lang(f"--bpe-model {shutil.copy(icefall_lang / 'bpe.model', 'pieces.model')}")
    names = load_tokens("lang/tokens.txt").names
    assert names == load_tokens(icefall_lang / "tokens.txt").names
    spellings = dict(
        line.split(" ", 1) for line in Path("lang/lexicon.txt").read_text().splitlines()
    )
    save_emissions(names, " ".join(spellings[word] for word in ["ANT", "AN", "TAN"]).split())
    assert decode() == "utt1 ANT AN TAN\n"


def test_prepare_lang_disambiguates_homophones_and_prefixes(decode):
    Path("lexicon").write_text("A a\nAN a n\nANT t\nTAN t\n")
    build_lang("--tokens letters --lexicon lexicon")
    assert Path("lang/lexicon_disambig.txt").read_text() == "A a #1\nAN a n\nANT t #1\nTAN t #2\n"
    save_emissions(LETTERS, "aant")
    assert decode("--tokens letters") == "utt1 A AN ANT\n"


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("prepare_lang.py other --tokens letters --words lm.arpa", "line 2: expected `word`"),
        ("prepare_lang.py other --tokens letters --words foreign", "no spelling, such as 'EMU'"),
        ("prepare_g.py lang words G.txt", "words: "),
        ("prepare_g.py lang lower.arpa G.txt", "letter case"),
        ("compile_hlg.py lang other.txt", "not made with this lang dir"),
        ("compile_fst.py lang other.txt", "not made with this lang dir"),
        ("compile_fst.py lang lm.arpa", "line 1: not an FST"),
    ],
)
def test_scripts_report_invalid_input(letter_lang, command, message, capfd):
    Path("foreign").write_text("OX\nEMU\nANT\n")
    Path("lower.arpa").write_text(ARPA.lower())
    Path("other.txt").write_text("0 1 9 0 0.5\n1 1 2 2 0.5\n1 0\n")
    capfd.readouterr()
    with pytest.raises(SystemExit, match="1"):
        run_script(command)
    assert re.search(message, capfd.readouterr().err)


@pytest.mark.parametrize("compress", [gzip.compress, lzma.compress])
def test_prepare_g_detects_compression_without_suffix(letter_lang, compress):
    Path("compressed").write_bytes(compress(Path("lm.arpa").read_text().encode("utf-8-sig")))
    run_script("prepare_g.py lang compressed other.txt")
    assert Path("other.txt").read_text() == Path("G.txt").read_text()


@pytest.mark.parametrize("as_vector", [False, True])
def test_load_graph_matches_saved_fsa(letter_lang, decode, as_vector):
    saved = k2.Fsa.from_dict(torch.load("lang/HLG.pt"))
    saved = k2.create_fsa_vec([saved]) if as_vector else saved
    saved.lm_scores, saved.dummy = saved.scores.clone(), 1
    torch.save(saved.as_dict(), "lang/HLG.pt")
    loaded = load_graph("lang/HLG.pt")
    assert (loaded.shape, loaded.aux_labels, loaded.dummy) == (saved.shape, saved.aux_labels, 1)
    for name in "labels", "scores", "lm_scores", "tokens":
        assert torch.equal(getattr(loaded, name), getattr(saved, name))
    assert decode("--tokens letters") == "utt1 AN ANT TAN A\n"


def test_graph_decoder_gives_same_result_for_pt_and_fst(letter_lang):
    run_script("compile_fst.py lang G.txt")
    [[from_pt], [from_fst]] = (
        fltop.GraphDecoder(f"lang/HLG.{suffix}", tokens=LETTERS).decode(np.load("utt1.npy"))
        for suffix in ("pt", "fst")
    )
    assert [(word.text, word.start) for word in from_pt.words[:2]] == [("AN", 0), ("ANT", 6)]
    assert (from_pt.words, from_pt.tokens) == (from_fst.words, from_fst.tokens)
    assert from_pt.score == pytest.approx(from_fst.score, abs=0.01)


def test_decode_command_logs_partial_path_with_utterance_id(letter_lang, decode, caplog):
    torch.save(k2.arc_sort(k2.ctc_graph([[2, 3] * 20])).as_dict(), "lang/HLG.pt")
    assert decode("--tokens letters").startswith("utt1 A AN")
    assert "utterance utt1 reaches no final state" in caplog.text


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (
            lambda saved: saved | {"labels_sym": k2.SymbolTable()},
            "k2.symbol_table.SymbolTable is refused",
        ),
        (lambda saved: saved["arcs"], "not a k2 graph"),
        (lambda saved: {"arcs": saved["arcs"]}, "no aux_labels"),
        (lambda saved: saved | {"arcs": saved["arcs"].flip(0)}, "damaged"),
        (lambda saved: saved | {"arcs": saved["arcs"] - 2}, "damaged"),
        (lambda saved: saved | {"aux_labels": k2.RaggedTensor([[1]])}, "aux_labels does not fit"),
        (lambda saved: saved | {"tokens": saved["tokens"][1:]}, "tokens does not fit"),
        (lambda saved: saved | {"aux_labels": saved["tokens"] + 50}, "which lang/words.txt lacks"),
        (lambda _: k2.ctc_topo(4, modified=True).as_dict(), "arc_sort"),
        (lambda _: k2.ctc_topo(5).as_dict(), "label 5"),
        (lambda _: k2.ctc_graph([[1], [2]]).as_dict(), "one graph"),
    ],
)
def test_decode_command_rejects_invalid_graph_file(letter_lang, decode, corrupt, message):
    torch.save(corrupt(torch.load("lang/HLG.pt")), "lang/HLG.pt")
    assert message in decode("--tokens letters")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--lm lm.arpa", "--lm cannot be combined with --graph"),
        ("--nbest 2", "--nbest cannot be combined with --graph"),
        ("--words words", "line 1: expected `word id`"),
        ("--tokens shuffled", "was built for the tokens of"),
        ("-o lang/words.txt", "would overwrite"),
    ],
)
def test_decode_command_rejects_invalid_graph_options(letter_lang, decode, options, message):
    Path("shuffled").write_text("\n".join(LETTERS[::-1]))
    assert message in decode(options)
