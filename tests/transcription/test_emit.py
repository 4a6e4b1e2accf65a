import shutil
from pathlib import Path

import numpy as np
import pytest
import soundfile

from fltop.cli import main
from fltop.vocabulary.token_formats import format_token_table, load_tokens


@pytest.fixture
def run_cli(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for seed, name in enumerate(["file.wav", "my talk.v2.flac"]):
        soundfile.write(name, np.random.default_rng(seed).uniform(-0.5, 0.5, 100_000), 16000)

    def run_main(*arguments):
        capsys.readouterr()
        status, (out, err) = main(list(map(str, arguments))), capsys.readouterr()
        return status, out, [line for line in err.splitlines() if line.startswith("fltop")]

    return run_main


@pytest.mark.parametrize("model", ["tiny_wav2vec2", "tiny_parakeet"])
def test_emit_then_decode_matches_transcribe(request, run_cli, model):
    audio = "file.wav", "my talk.v2.flac", "--model", request.getfixturevalue(model), "--window", 5
    assert run_cli("emit", *audio, "-o", "dev") == (0, "", [])
    status, out, _ = run_cli("decode", "dev")
    assert (status, out) == run_cli("transcribe", *audio, "--format", "kaldi")[:2]
    assert [line.split(" ", 1)[0] for line in out.splitlines()] == ["file", "my_talk.v2"]


def test_emit_continues_after_a_bad_file_and_overwrites_nothing(
    run_cli, tiny_wav2vec2, tiny_parakeet
):
    Path("bad.m4a").write_text("not audio")
    emit = "emit", "--model", tiny_wav2vec2, "-o", "dev"
    status, _, (error, summary) = run_cli(*emit, "bad.m4a", "file.wav")
    assert status == 1 and "bad.m4a: damaged" in error and "1 of 2" in summary
    assert sorted(path.name for path in Path("dev").glob("[!.]*")) == ["file.npz", "tokens.txt"]
    assert "dev/file.npz exists" in run_cli(*emit, "file.wav")[2][0]
    shutil.copy("file.wav", "FILE.flac")
    assert "the same name" in run_cli(*emit, "file.wav", "FILE.flac")[2][0]
    assert "different tokens" in run_cli(*emit, "my talk.v2.flac", "--model", tiny_parakeet)[2][0]
    assert run_cli(*emit, "my talk.v2.flac")[0] == run_cli(*emit, "file.wav", "--overwrite")[0] == 0
    assert "is a file" in run_cli(*emit, "file.wav", "-o", "file.wav")[2][0]


def test_emit_overwrite_never_mixes_two_models(run_cli, tiny_wav2vec2, tiny_parakeet):
    shutil.copy("file.wav", ".hidden.wav")
    assert run_cli("emit", "file.wav", ".hidden.wav", "--model", tiny_wav2vec2, "-o", "dev")[0] == 0
    expected = run_cli("decode", "dev")[1]
    assert [line.split()[0] for line in expected.splitlines()] == [".hidden", "file"]
    emit = "emit", "--model", tiny_parakeet, "-o", "dev", "--overwrite"
    assert "_hidden.npz still needs" in run_cli(*emit, "file.wav")[2][0]
    assert run_cli("decode", "dev")[1] == expected
    Path(".hidden.wav").write_text("not audio")
    assert run_cli(*emit, "file.wav", ".hidden.wav")[0] == 1
    assert sorted(path.name for path in Path("dev").glob("[!.]*")) == ["file.npz", "tokens.txt"]
    assert run_cli("decode", "dev")[0] == 0


@pytest.mark.parametrize(
    ("names", "blank", "separator"),
    [
        (["<pad>", "|", "a"], 0, "|"),
        (["<s>", "<pad>", "</s>", "|", "a"], 0, "|"),
        (["<s>", "<pad>", "</s>", "|", "a"], 1, "|"),
        (["a", " ", "\n", ""], 3, " "),
        (["a", "/", "-", "~"], 3, "/"),
    ],
)
def test_token_table_round_trip_preserves_blank_and_separator(tmp_path, names, blank, separator):
    (tmp_path / "tokens.txt").write_text(format_token_table(names, blank, separator))
    tokens = load_tokens(tmp_path / "tokens.txt")
    assert (tokens.blank, tokens.separator) == (blank, names.index(separator))
    assert len(tokens.names) == len(names) and tokens.ids["a"] == names.index("a")
