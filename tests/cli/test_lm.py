import json
import lzma
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import fltop
from fltop.cli import main
from fltop.lm import load_lm
from reference import BackoffLM, make_peaked_emissions

TOKENS = ["-", "|", *"acdgot"]
TEXT = "cat\ndog cat\ncat dog\n"
DEMO_TEXT = Path(__file__).resolve().parents[2] / "recipes/librispeech/demo/extra-text.txt"


@pytest.fixture(autouse=True)
def text_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("text").write_text(TEXT)


def run_lm(command):
    return main(["lm", *command.split()])


def decode_cat(decoder):
    """Decode emissions that slightly favor `cot` over `cat`."""
    frames = make_peaked_emissions(TOKENS, "c o t |", 0.999)
    frames[1, [TOKENS.index("o"), TOKENS.index("a")]] = np.log([0.6, 0.4])
    return decoder.decode(frames)[0]


@pytest.mark.parametrize("name", ["lm.arpa", "lm.arpa.gz", "lm.arpa.zst", "lm.bin"])
def test_lm_train_gives_the_same_scores_in_every_output_format(name, capsys):
    assert run_lm(f"train text -o {name}") == run_lm("train text -o plain") == 0
    assert Path(name).read_bytes().startswith(b"\\data\\") == (name == "lm.arpa")
    best = decode_cat(fltop.Decoder(TOKENS, name))
    assert (best.text, best.score) == ("cat", decode_cat(fltop.Decoder(TOKENS, "plain")).score)
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize("flags", ["--tokens model/vocab.json", "--model model"])
def test_lm_train_normalizes_text_to_the_tokens(flags):
    Path("model").mkdir()
    Path("model/config.json").write_text(json.dumps({"pad_token_id": 0, "vocab_size": len(TOKENS)}))
    vocabulary = {name: index for index, name in enumerate(["<pad>", *TOKENS[1:]])}
    Path("model/vocab.json").write_text(json.dumps(vocabulary))
    Path("prose").write_text('Cat!\n"Dog, CAT."\ncat-dog\n')
    assert run_lm(f"train prose {flags} -o prose.arpa") == run_lm("train text -o lm.arpa") == 0
    assert Path("prose.arpa").read_text() == Path("lm.arpa").read_text()


def test_lm_train_concatenates_inputs_before_pruning():
    assert run_lm("train text text --order 3 --prune 0 2 -o lm.arpa") == 0
    assert Path("lm.arpa").read_text().startswith("\\data\\\nngram 1=5\nngram 2=2\nngram 3=0\n")


def test_lm_train_and_compile_read_standard_input():
    fltop_lm = '"$0" -m fltop lm'
    script = f"cat text | {fltop_lm} train - -o lm; gzip <lm | {fltop_lm} compile - -o lm.bin"
    subprocess.run(["sh", "-ec", script, sys.executable], check=True)
    assert run_lm("train text -o direct.bin") == 0
    assert Path("lm.bin").read_bytes() == Path("direct.bin").read_bytes()


@pytest.mark.peer
@pytest.mark.parametrize("order", range(1, 7))
@pytest.mark.parametrize("has_unknown", [False, True])
def test_lm_compile_output_scores_correctly_in_kenlm(order, has_unknown):
    import kenlm

    rng, words = np.random.default_rng(order), [f"w{number}é" for number in range(30)]
    reference = BackoffLM(rng, words, order, has_unknown)  # Many suffixes are missing.
    reference.write(Path("lm.arpa"))
    assert run_lm("compile lm.arpa -o lm.bin") == 0
    fltop_model, kenlm_model = load_lm("lm.bin"), kenlm.Model("lm.bin")
    assert fltop_model.list_words() == load_lm("lm.arpa").list_words()
    for ngram in list(reference.ngrams)[::-7]:
        sentence = [word for word in ngram if word[0] != "<"] + ["other", "w1é"]
        expected = pytest.approx(reference(sentence), abs=1e-3)
        assert kenlm_model.score(" ".join(sentence)) == expected
        assert fltop_model.score_sentence(fltop_model.get_word_ids(sentence)).sum() == expected


@pytest.mark.peer
def test_lm_compile_matches_build_binary(data):
    Path("lm.xz").write_bytes(lzma.compress((data / "lm/small.arpa").read_bytes(), preset=0))
    assert run_lm("compile lm.xz -o lm.bin") == 0
    actual, expected = np.fromfile("lm.bin", "u1"), np.fromfile(data / "lm/small.probing.bin", "u1")
    assert (actual != expected).sum() == 1  # The sign bit of the score of <s>, which is zero.


def test_lm_compile_does_not_affect_a_decoder_that_uses_the_old_binary():
    assert run_lm("train text -o lm.bin") == 0
    decoder = fltop.Decoder(TOKENS, "lm.bin")
    expected = decode_cat(decoder).score
    assert main(["lm", "train", str(DEMO_TEXT), "-o", "demo.arpa"]) == 0
    assert run_lm("compile demo.arpa -o lm.bin") == 0
    assert decode_cat(decoder).score == expected
    assert "THE" in load_lm("lm.bin").list_words()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("train missing -o old", "missing"),
        ("train text --order 99 -o old", "order must"),
        ("train old -o old", "would overwrite an input"),
        ("compile text -o old", "text: it is neither"),
        ("compile lm.bin -o old", "lm.bin: it is not ARPA but KenLM's binary"),
    ],
)
def test_lm_reports_an_error_in_one_line_and_keeps_the_output(command, message, capsys):
    assert run_lm("train text -o lm.bin") == 0
    Path("old").write_text("unchanged")
    assert run_lm(command) == 1
    error = capsys.readouterr().err
    assert message in error and error.count("\n") == 1
    assert Path("old").read_text() == "unchanged"
    assert sorted(path.name for path in Path().iterdir()) == ["lm.bin", "old", "text"]
