import os
import resource
from pathlib import Path

import numpy as np
import pytest
import torch

from fltop.cli import main
from reference import make_peaked_emissions

TOKENS = ["-", "|", "a", "b"]
ONE, TWO = make_peaked_emissions(TOKENS, "a b | a"), make_peaked_emissions(TOKENS, "b - b |")


class MaliciousPickle:
    def __reduce__(self):
        return os.mkdir, ("code_was_executed",)


@pytest.fixture
def decode(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("tokens.txt").write_text("\n".join(TOKENS))
    np.savez("dev.npz", one=ONE, two=TWO.astype(np.float16))

    def run_decode(arguments):
        status = main(["decode", "--tokens", "tokens.txt", *arguments.split()])
        return status, *capsys.readouterr()

    return run_decode


def test_decode_reads_npz_npy_and_pt_files(decode):
    np.save("single.npy", ONE)
    np.save("stack.npy", [ONE, TWO])
    torch.save({"key": torch.from_numpy(TWO).bfloat16()}, "saved.pt")
    status, out, _ = decode("dev.npz single.npy stack.npy saved.pt")
    assert status == 0
    assert out == "one ab a\ntwo bb\nsingle ab a\nstack-0 ab a\nstack-1 bb\nkey bb\n"


def test_decode_reads_more_files_than_the_open_file_limit(decode):
    for number in range(300):
        np.save(f"{number}.npy", ONE)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/dev/fd")) + 100, limits[1]))
    try:
        assert decode(" ".join(f"{number}.npy" for number in range(300)))[1].count("ab a") == 300
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def test_decode_writes_the_output_file_and_prints_the_wer(decode):
    Path("text").write_bytes(b"\xef\xbb\xbfone\tAB A\r\n\r\nextra X\r\ntwo  b b \r\n")
    assert decode("dev.npz --text text -o out")[1] == "%WER 50.00 [ 2 / 4, 0 ins, 1 del, 1 sub ]\n"
    assert Path("out").read_text() == "one ab a\ntwo bb\n"


def test_nbest_appends_the_rank_to_each_id(decode):
    keys = [line.split()[0] for line in decode("dev.npz --nbest 2")[1].splitlines()]
    assert keys == ["one-1", "one-2", "two-1", "two-2"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("absent.npz", "absent.npz"),
        ("tokens.txt", ".npz, .npy or .pt"),
        ("truncated.npz", "truncated.npz is damaged"),
        ("malicious.npy", "malicious.npy"),
        ("malicious.pt", "malicious.pt"),
        ("nan.npz", "bad: the emissions hold NaN in frame 0\n"),
        ("dev.npz dev.npz", "'one' is in both"),
        ("dev.npz --text short", "such as 'two'"),
        ("dev.npz --beam-size 0", "beam_size"),
        ("dev.npz --lm tokens.txt", "neither a KenLM binary"),
        ("dev.npz -o dev.npz", "overwrite"),
        ("dev.npz -o missing/out", "that exists"),
    ],
)
def test_decode_reports_an_error_in_one_line_and_keeps_the_output(decode, arguments, message):
    Path("truncated.npz").write_bytes(Path("dev.npz").read_bytes()[:300])
    Path("short").write_text("one ab\n")
    Path("out").write_text("kept")
    np.savez("nan.npz", good=ONE, bad=ONE * np.nan)
    np.save("malicious.npy", np.array([MaliciousPickle()]))
    torch.save(MaliciousPickle(), "malicious.pt")
    status, out, err = decode(f"-o out {arguments}")
    assert (status, out, err.count("\n")) == (1, "", 1) and message in err
    assert Path("out").read_text() == "kept" and not Path("code_was_executed").exists()


def test_decode_reaches_the_expected_wer_on_test_other(data, tmp_path, capsys):
    model = data / "wav2vec2"
    arguments = [model / "test-other.npz", "--tokens", model / "tokens.txt", "-o", tmp_path / "out"]
    arguments += ["--lexicon", model / "lexicon.txt", "--lm", data / "lm/4gram.arpa.gz"]
    assert main(["decode", *map(str, arguments), "--text", str(data / "text/test-other.txt")]) == 0
    assert 7 < float(capsys.readouterr().out.split()[1]) < 8
    assert len((tmp_path / "out").read_text().splitlines()) == 240


def test_decode_warns_with_the_id_of_an_empty_result(decode, caplog):
    Path("lexicon.txt").write_text("a a |\n")
    np.savez("oov.npz", oov=make_peaked_emissions(TOKENS, "- b -", 0.9999))
    assert decode("oov.npz --lexicon lexicon.txt")[:2] == (0, "oov\n")
    assert "utterance oov is empty" in caplog.text


@pytest.mark.parametrize("output", [None, "new", "old"])
def test_decode_continues_after_a_bad_file_and_keeps_an_existing_output(decode, output):
    Path("truncated.npz").write_bytes(Path("dev.npz").read_bytes()[:300])
    np.savez("nan.npz", good=ONE, bad=ONE * np.nan, worse=ONE[:, :2])
    Path("old").write_text("kept")
    status, out, err = decode("truncated.npz nan.npz dev.npz" + f" -o {output}" * bool(output))
    lines = err.splitlines()
    assert status == 1 and lines[-1].endswith("2 of 3 files failed")
    assert "truncated.npz is damaged" in lines[0] and "nan.npz: utterance bad" in lines[1]
    actual = Path(output.replace("old", "old.incomplete")).read_text() if output else out
    assert actual == "one ab a\ntwo bb\n" and Path("old").read_text() == "kept"


def test_decode_finds_emissions_and_tokens_in_a_directory(decode, capsys):
    assert main(["decode", "."]) == 0 and capsys.readouterr().out == "one ab a\ntwo bb\n"
    Path("other").mkdir()

    def get_error():
        assert main(["decode", ".", "other"]) == 1
        return capsys.readouterr().err

    assert "contains no .npz" in get_error()
    Path("other/a.npy").touch()
    assert "pass --tokens" in get_error()
    Path("other/tokens.txt").touch()
    assert "different models" in get_error()


def test_decode_writes_timed_formats_with_a_frame_shift(decode):
    np.savez("late.npz", a=TWO)
    assert "needs --frame-shift" in decode("dev.npz --format ctm")[2]
    lines = decode("dev.npz late.npz --format ctm --frame-shift 0.1")[1].splitlines()
    assert [line.rsplit(" ", 1)[0] for line in lines] == [
        "a 1 0.00 0.30 bb",
        "one 1 0.00 0.20 ab",
        "one 1 0.30 0.10 a",
        "two 1 0.00 0.30 bb",
    ]
    assert "pass -o DIR" in decode("dev.npz --format srt --frame-shift 0.1")[2]
    assert decode("dev.npz --format srt --frame-shift 0.1 -o out")[0] == 0
    assert Path("out/one.srt").read_text() == "1\n00:00:00,000 --> 00:00:00,400\nab a\n\n"
    assert "--nbest needs" in decode("dev.npz --format ctm --nbest 2")[2]
