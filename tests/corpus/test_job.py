import io
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import lhotse
import numpy as np
import pytest
import soundfile

from fltop.corpus import pipeline
from fltop.corpus.utterances import read_utterances
from fltop.transcription import DEFAULT_MODEL, Transcriber

DEMO = Path(__file__).resolve().parents[2] / "recipes/librispeech/demo/train-demo/1/1"


def get_ids(text):
    return [line.split()[0] for line in text.splitlines()]


def load_cuts(directory):
    paths = sorted(Path(directory).glob("*.jsonl.gz"))
    cuts = lhotse.CutSet.from_cuts(cut for path in paths for cut in lhotse.CutSet.from_file(path))
    lhotse.validate(cuts, read_data=True)
    return cuts


@pytest.fixture
def model_inputs(monkeypatch):
    """Records the lengths of the model's inputs. `interrupt_at` simulates Ctrl-C at that input."""

    class Inputs(list):
        interrupt_at = None

    lengths, compute = Inputs(), pipeline.BatchRunner.compute_emissions

    def record_inputs(self, inputs):
        if inputs and len(lengths) == lengths.interrupt_at:
            lengths.interrupt_at = None
            raise KeyboardInterrupt
        lengths.extend(map(len, inputs))
        return compute(self, inputs)

    monkeypatch.setattr(pipeline.BatchRunner, "compute_emissions", record_inputs)
    return lengths


def test_segments_match_their_samples_with_times_in_the_recording(run_job, model_directory):
    assert run_job("transcribe data --format json -o out") == (0, "", [])
    results = list(map(json.loads, Path("out/transcripts.jsonl").read_text().splitlines()))
    actual = [(result["id"], result["start"], result["duration"]) for result in results]
    assert actual == [("a", 1.5, 1), ("b", 0.5, 1.5), ("c", 0.25, 1.5)]
    samples = soundfile.read("s1/001.wav", start=24_000, stop=40_000)[0]
    expected = Transcriber(model_directory).transcribe(samples, 16000).words
    assert expected and [(word["text"], word["end"]) for word in results[0]["words"]] == [
        (word.text, round(word.end + 1.5, 3)) for word in expected
    ]


@pytest.mark.parametrize(
    ("data", "ids"), [("data", "r1 r2"), ("s2/001.wav s1/001.wav", "s1-001 s2-001")]
)
def test_ctm_is_sorted_by_recording_and_start(run_job, data, ids):
    lines = run_job(f"transcribe {data} --format ctm")[1].splitlines()
    keys = [(fields[0], float(fields[2])) for fields in map(str.split, lines)]
    assert keys == sorted(keys) and {key for key, _ in keys} == set(ids.split())


def test_cuts_are_valid_and_equal_those_of_emit_and_decode(run_job):
    data = f"data {DEMO}/1-1-0103.opus"
    assert run_job(f"transcribe {data} --format cuts -o out")[0] == 0
    cuts = load_cuts("out")
    assert list(cuts.ids) == ["a", "b", "c", "1-1-0103"] and cuts["b"].num_channels == 2
    [supervision] = cuts["a"].supervisions
    words = supervision.alignment["word"]
    assert supervision.speaker == "ann" and supervision.text.split() == [w.symbol for w in words]
    assert all(1.5 <= word.start < word.end <= 2.5 and 0 <= word.score <= 1 for word in words)
    assert run_job(f"emit {data} -o emissions")[0] == 0
    assert run_job("decode emissions --format cuts -o decoded")[0] == 0
    assert {cut.id: cut for cut in load_cuts("decoded")} == {cut.id: cut for cut in cuts}


def test_manifest_gives_the_same_text_as_a_data_directory(run_job):
    expected = run_job("transcribe data --channel 2")[1].split()[1:]
    cut, stereo = (lhotse.Recording.from_file(f"{s}/001.wav", s).to_cut() for s in ("s1", "s2"))
    supervisions = [
        lhotse.SupervisionSegment("a", "s1", 1.5, 1.0, gender="f"),
        lhotse.SupervisionSegment("c", "s1", 0.25, 1.5),
    ]
    cuts = [
        lhotse.fastcopy(cut, supervisions=supervisions),
        stereo.truncate(offset=0.5).to_mono()[1].with_id("b"),
        cut.perturb_speed(1.5).with_id("fast"),
    ]
    lhotse.CutSet.from_cuts(cuts).to_file("cuts.jsonl.gz")
    assert run_job("transcribe cuts.jsonl.gz --format cuts -o out")[0] == 0
    results = {cut.id: cut.supervisions[0] for cut in load_cuts("out")}
    assert results["b"].text.split() == expected != [] and results["a"].gender == "f"
    assert f"a {results['a'].text}\n" in run_job("transcribe data")[1]
    assert 1.5 < results["fast"].alignment["word"][-1].end <= 2
    assert "overwrite an input" in run_job("transcribe cuts.jsonl.gz --format cuts -o .")[2][0]
    lhotse.SupervisionSet.from_segments(supervisions).to_file("supervisions.jsonl")
    assert "lhotse cut simple" in run_job("transcribe supervisions.jsonl")[2][0]


def test_recording_manifests_and_mixed_cuts_are_read(run_job):
    recording = lhotse.Recording.from_file("s1/001.wav")
    lhotse.RecordingSet.from_recordings([recording]).to_file("recordings.json.gz")
    assert run_job("transcribe recordings.json.gz") == run_job(
        "transcribe s1/001.wav --format kaldi"
    )
    mixed = recording.to_cut().pad(duration=4, direction="left").with_id("mixed")
    lhotse.CutSet.from_cuts([mixed]).to_file("mixed.jsonl")
    result = json.loads(run_job("transcribe mixed.jsonl --format json")[1])
    assert result["id"] == "mixed" and 3.5 < result["words"][-1]["end"] <= 4
    assert "MixedCut" in run_job("transcribe mixed.jsonl --format cuts")[2][0]


def test_bad_utterances_are_reported_and_the_others_finish(run_job):
    Path("data/wav.scp").write_bytes(b"\xef\xbb\xbfr2\ts1/001.wav \r\n\r\nr1 absent.wav\r\n")
    with open("data/segments", "a") as file:
        file.write("d r2 2 1\ne r2 2 9\nf r9 0 1\n../g r2 2 3.2\n")
    status, _, errors = run_job("transcribe data --format srt -o out")
    assert status == 1 and errors[-1] == "fltop transcribe: 4 of 7 utterances failed"
    for message in (
        "b: absent.wav",
        "d: data: segments",
        "e: s1/001.wav: the recording ends",
        "'r9'",
    ):
        assert any(message in line for line in errors)
    assert sorted(os.listdir("out")) == [".records", "_._g.srt", "a.srt", "c.srt"]


def test_wav_scp_command_runs_once_and_only_if_allowed(run_job):
    expected = run_job("transcribe data")[1]
    Path("data/wav.scp").write_text("r2 echo >> calls; cat s1/001.wav |\nr1 s2/001.wav\n")
    status, out, errors = run_job("transcribe data")
    assert (status, get_ids(out)) == (1, ["b"]) and "--allow-commands" in errors[0]
    assert not Path("calls").exists()
    assert run_job("transcribe data --allow-commands -o out")[0] == 0
    assert Path("out/transcripts.txt").read_text() == expected
    assert Path("calls").read_text() == "\n"


def test_failed_command_runs_once_for_all_its_segments(run_job):
    Path("data/wav.scp").write_text("r2 echo >> calls; exit 3 |\nr1 s2/001.wav\n")
    status, out, errors = run_job("transcribe data --allow-commands")
    assert (status, get_ids(out), Path("calls").read_text()) == (1, ["b"], "\n")
    assert sum("exited with status 3" in line for line in errors) == 2


def test_command_output_has_no_name_that_a_killed_job_could_leak(run_job, monkeypatch):
    Path("temporary").mkdir()
    monkeypatch.setattr("tempfile.tempdir", "temporary")
    Path("data/wav.scp").write_text("r2 ls temporary > names; cat s1/001.wav |\nr1 s2/001.wav\n")
    assert run_job("transcribe data --allow-commands --format cuts -o out")[0] == 0
    assert "fltop" not in Path("names").read_text()
    assert next(iter(lhotse.CutSet.from_file("out/cuts.jsonl.gz"))).recording.duration == 3


def test_recording_with_the_id_of_a_listed_utterance_is_refused(run_job):
    Path("data/segments").write_text("A r2 0 1\n")
    shutil.copy("s2/001.wav", "A.wav")
    for flags in "-o out", "":
        assert "the same name" in run_job(f"transcribe data A.wav {flags}")[2][0]


def test_results_do_not_share_a_line_with_the_progress_bar(run_job, monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    with monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", terminal := Terminal())
        patch.setattr(sys, "stderr", terminal)
        assert run_job("transcribe data")[0] == 0
    visible_lines = [line.rpartition("\r")[2] for line in terminal.getvalue().split("\n")]
    assert " of audio [" in terminal.getvalue()
    assert set(run_job("transcribe data")[1].splitlines()) <= set(visible_lines)


def test_manifest_cannot_run_a_command(run_job):
    recording = lhotse.Recording.from_file("s1/001.wav")
    sources = {"command": "touch ran", "url": "pipe:touch ran", "file": "a; touch ran; .sph"}
    shutil.copy("s1/001.wav", sources["file"])
    cuts = [
        lhotse.fastcopy(
            recording, id=kind, sources=[lhotse.AudioSource(kind, [0], source)]
        ).to_cut()
        for kind, source in sources.items()
    ]
    lhotse.CutSet.from_cuts(cuts + [cut.perturb_speed(1.1) for cut in cuts]).to_file("cuts.jsonl")
    shutil.copy("cuts.jsonl", "pipe:touch ran;.jsonl")
    status, out, _ = run_job("transcribe cuts.jsonl")
    assert (status, get_ids(out)) == (1, ["file", "file_sp1.1"])
    assert len(list(read_utterances([Path("pipe:touch ran;.jsonl")]))) == 6
    assert not Path("ran").exists()


def test_shards_together_equal_the_whole_job(run_job):
    for number in range(1, 5):
        assert run_job(f"transcribe data -o out --shard {number}/4")[0] == 0
    texts = [Path(f"out/transcripts.{number}-of-4.txt").read_text() for number in range(1, 5)]
    assert "".join(texts) == run_job("transcribe data")[1] and texts.count("") == 1
    assert "another shard count" in run_job("transcribe data -o out --shard 1/2")[2][0]
    with pytest.raises(SystemExit):
        run_job("transcribe data --shard 0/4")


def test_resume_repeats_only_unfinished_and_changed_utterances(run_job, model_inputs):
    command, output = "transcribe data -o out", Path("out/transcripts.txt")
    model_inputs.interrupt_at = 2
    assert run_job(command)[0] == 130 and not output.exists()
    with open("out/.transcripts.txt.journal", "a") as journal:
        journal.write('["an incomplete record')
    assert "pass --resume or --overwrite" in run_job(command)[2][0]
    assert "--beam-size was None, not 3" in run_job(f"{command} --resume --beam-size 3")[2][0]
    assert run_job(f"{command} --resume")[0] == run_job(f"{command} --resume")[0] == 0
    assert len(model_inputs) == 3 and get_ids(output.read_text()) == ["a", "b", "c"]
    Path("data/segments").write_text("a r2 1.5 2\nb r1 0.5 -1\n")
    assert run_job(f"{command} --resume")[0] == 0 and model_inputs[3:] == [8000]
    assert output.read_text() == run_job("transcribe data")[1]


def test_resume_restores_an_utterance_that_was_removed_and_added_again(run_job):
    segments = Path("data/segments").read_text()
    for text in segments, "a r2 1.5 2.5\n", segments:
        Path("data/segments").write_text(text)
        assert run_job("transcribe data -o out --resume")[0] == 0
        assert get_ids(Path("out/transcripts.txt").read_text()) == get_ids(text)


@pytest.mark.parametrize("format_name", ["srt", "json"])
def test_resume_never_keeps_results_of_other_settings(run_job, model_inputs, format_name):
    command = f"transcribe data -o out --format {format_name} --settings settings.json"
    Path("settings.json").write_text('{"version": 1, "beam_size": 2}')
    assert run_job(command)[0] == 0
    Path("settings.json").write_text('{"version": 1, "beam_size": 3}')
    assert "--beam-size was 2, not 3" in run_job(f"{command} --resume")[2][0]
    for _ in range(2):
        assert run_job(f"{command} --resume --overwrite")[0] == 0 and len(model_inputs) == 6


@pytest.mark.parametrize("format_name", ["srt", "json"])
@pytest.mark.parametrize("finished_count", [0, 2])
def test_resume_completes_an_interrupted_overwrite(
    run_job, model_inputs, format_name, finished_count
):
    command = f"transcribe data -o out --format {format_name}"
    assert run_job(command)[0] == 0
    model_inputs.interrupt_at = 3 + finished_count
    assert run_job(f"{command} --overwrite")[0] == 130
    assert run_job(f"{command} --resume")[0] == 0 and len(model_inputs) == 6


def test_resume_refuses_a_file_from_another_recording_or_program(run_job):
    assert run_job("transcribe s1/001.wav -o out")[0] == 0
    assert "another recording" in run_job("transcribe s2/001.wav -o out --resume")[2][0]
    Path("s1/001.txt").write_text("reference")
    assert "no record" in run_job("transcribe s1/001.wav -o s1 --resume")[2][0]
    assert Path("s1/001.txt").read_text() == "reference"


def test_resume_continues_within_a_long_recording(run_job, model_inputs, monkeypatch):
    monkeypatch.setattr(pipeline, "CHECKPOINT_DELAY_SECONDS", 0)
    soundfile.write("long.wav", np.random.default_rng(0).uniform(-0.5, 0.5, 320_000), 16000)
    command = "emit s1/001.wav long.wav --window 5"
    run_job(f"{command} -o expected")
    window_count = len(model_inputs)
    model_inputs.interrupt_at = window_count + 4
    assert run_job(f"{command} -o out")[0] == 130 and not Path("out/long.npz").exists()
    assert run_job(f"{command} -o out --resume")[0] == 0 and len(model_inputs) == 2 * window_count
    assert sorted(os.listdir("out")) == [".records", "001.npz", "long.npz", "tokens.txt"]
    np.testing.assert_array_equal(*(np.load(f"{d}/long.npz")["long"] for d in ("out", "expected")))


def test_main_leaves_the_exit_status_and_exit_handlers_to_its_caller():
    code = "import atexit, fltop.cli; atexit.register(print, 'done'); exit(fltop.cli.main() + 6)"
    command = [sys.executable, "-c", code, "transcribe", "a.wav", "--resume"]
    process = subprocess.run(command, capture_output=True, text=True)
    assert (process.returncode, process.stdout) == (7, "done\n") and "--out" in process.stderr


def test_batches_give_the_results_of_single_utterances(run_job):
    expected = run_job("transcribe data absent.wav")
    assert run_job("transcribe data absent.wav --batch-seconds 10") == expected


def test_align_gives_the_lines_of_a_transcript(run_job):
    lines = ["The old fisherman", "ate 2 coffee, yesterday."]
    shutil.copy(DEMO / "1-1-0103.opus", "talk.opus")
    Path("talk.txt").write_bytes("\r\n\r\n".join(lines).encode("utf-8-sig"))
    assert run_job(f"align talk.opus --model {DEFAULT_MODEL} --format cuts -o out")[0] == 0
    first, second = load_cuts("out").trim_to_supervisions(keep_overlapping=False)
    assert [cut.supervisions[0].text for cut in (first, second)] == lines
    assert first.end <= second.start and first.supervisions[0].score > 0.8
    fisherman = first.supervisions[0].alignment["word"][2]
    assert fisherman.symbol == "fisherman" and fisherman.start == pytest.approx(0.5, abs=0.1)


def test_align_finds_transcripts_and_reports_missing_ones(run_job):
    def get_texts(arguments):
        status, out, errors = run_job(f"align {arguments}")
        results = map(json.loads, out.splitlines())
        return status, {r["id"]: [line["text"] for line in r["lines"]] for r in results}, errors[:1]

    Path("data/text").write_text("a Ab, c\nc CAB\n")
    status, texts, [error] = get_texts("data")
    assert (status, texts) == (1, {"a": ["Ab, c"], "c": ["CAB"]}) and "utterance b" in error
    Path("lines.txt").write_text("001 a\nb c\n")
    assert get_texts("s1/001.wav lines.txt") == (0, {"001": ["001 a", "b c"]}, [])
    assert get_texts("s1/001.wav --text lines.txt") == (0, {"001": ["a"]}, [])
    assert run_job("align s1/001.wav lines.txt --format srt")[1].count(" --> ") >= 2
    assert "s1/001.txt does not exist" in get_texts("s1/001.wav")[2][0]
    Path("s1/001.txt").write_text("\n")
    assert "the transcript is empty" in run_job("align s1/001.wav")[2][0]
