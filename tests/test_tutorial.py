"""The commands and the code of docs/tutorial.md run on recordings of the demo corpus."""

import glob
import re
import shlex
import shutil
from pathlib import Path

import av

from fltop.cli import main
from fltop.evaluation.wer import ErrorAnalysis, read_references

ROOT = Path(__file__).resolve().parents[1]
DEMO = ROOT / "recipes/librispeech/demo"


def convert_to_m4a(source_path, target_path):
    with av.open(source_path) as source, av.open(target_path, "w") as target:
        stream = target.add_stream("aac", 48000, layout="mono")
        for frame in [*source.decode(audio=0), None]:  # None flushes the encoder.
            target.mux(stream.encode(frame))


def create_input_files():
    shutil.copy(DEMO / "extra-text.txt", "domain.txt")
    references = dict(
        line.split(" ", 1)
        for path in DEMO.glob("*/*/*/*.trans.txt")
        for line in path.read_text().splitlines()
    )
    with open("references.txt", "w") as file:
        for subset in "dev", "test":
            Path(subset).mkdir()
            for path in sorted(DEMO.glob(f"{subset}-demo/*/*/*.opus"))[::2][:20]:
                convert_to_m4a(path, Path(subset, f"{path.stem}.m4a"))
                print(path.stem, references[path.stem], file=file)
    convert_to_m4a(DEMO / "train-demo/1/1/1-1-0103.opus", Path("talk.m4a"))


def expand_arguments(command):
    """Split `command` and expand its wildcards, as a shell would."""
    arguments = shlex.split(command)
    return [path for argument in arguments for path in sorted(glob.glob(argument)) or [argument]]


def mask_counts(report):
    """Remove numbers and confusions, since the model's rounding errors depend on the CPU."""
    return [re.sub(r"[-+]?[\d.]+", "N", line) for line in report.splitlines() if "->" not in line]


def parse_last_wer(report):
    return float(re.findall(r"%WER (\S+)", report)[-1])


def test_tutorial_prints_shown_reports_and_transcribes_recording(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    create_input_files()
    page = (ROOT / "docs/tutorial.md").read_text("utf-8")
    last_output = ""
    for language, block in re.findall(r"(?s)```(\w+)\n(.*?)```", page):
        if language == "sh":
            for command in re.findall(r"(?m)^fltop (.*)", block):
                assert main(expand_arguments(command)) == 0, command
                last_output = capsys.readouterr().out
        elif language == "text":
            assert mask_counts(last_output) == mask_counts(block)
            assert parse_last_wer(last_output) < parse_last_wer(block) + 4
        else:
            exec(block, {})
    references, hypotheses = map(read_references, ("references.txt", "tuned.txt"))
    assert ErrorAnalysis(references, hypotheses).word_errors.percent < 19  # 24.3 without tuning.
    expected = "THE OLD FISHERMAN ATE COFFEE YESTERDAY\n"
    assert capsys.readouterr().out == expected
    assert expected in Path("subtitles/talk.vtt").read_text()
