import json
import os
import shutil
import subprocess
import sys
import tracemalloc
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
import transformers

from fltop.cli import main
from fltop.evaluation.wer import count_errors, read_references
from fltop.transcription import Transcriber
from fltop.transcription.audio import resample_array
from fltop.transcription.pretrained import PretrainedModel

DEMO = Path(__file__).resolve().parents[2] / "recipes/librispeech/demo"
UTTERANCE_IDS = "116-288045-0010", "116-288048-0010"


class MaliciousPickle:
    def __reduce__(self):
        return os.mkdir, ("code_was_executed",)


def make_noise(seconds):
    return np.random.default_rng(0).uniform(-0.5, 0.5, round(16000 * seconds))


@pytest.fixture
def run_transcribe(tmp_path, monkeypatch, capsys, tiny_wav2vec2):
    monkeypatch.chdir(tmp_path)
    for name in "a.wav", "my talk.flac":
        soundfile.write(name, make_noise(1), 16000)

    def run_main(*arguments):
        capsys.readouterr()
        status = main(["transcribe", "--model", str(tiny_wav2vec2), *map(str, arguments)])
        out, err = capsys.readouterr()
        return status, out, [line for line in err.splitlines() if line.startswith("fltop")]

    return run_main


def test_transcribe_gives_the_same_words_and_times_with_short_windows(data, tmp_path):
    paths = [next((data / "LibriSpeech").rglob(f"{key}.flac")) for key in UTTERANCE_IDS]
    first, second = (soundfile.read(path)[0] for path in paths)
    text = " ".join(map(read_references(data / "text/dev-other.txt").get, UTTERANCE_IDS))
    blocks = resample_array(np.concatenate([first, second]), 16000, 44100)
    stereo = np.tile(np.concatenate(list(blocks))[:, None], 2)
    soundfile.write(tmp_path / "a.flac", stereo, 44100)
    lm = data / "lm/3gram-pruned.arpa.gz"
    unwindowed, windowed = (
        Transcriber(lm=lm, window=seconds).transcribe(tmp_path / "a.flac") for seconds in (20, 5)
    )
    assert (
        unwindowed.duration == pytest.approx(len(stereo) / 44100, abs=1e-3)
        and unwindowed.duration > 8
    )
    assert count_errors([text], [unwindowed.text]).errors == 0 and windowed.text == unwindowed.text
    for expected, actual in zip(unwindowed.words, windowed.words, strict=True):
        assert (actual.start, actual.end) == pytest.approx((expected.start, expected.end), abs=0.07)
    assert unwindowed.words[8].end < len(first) / 16000 < unwindowed.words[9].start


@pytest.mark.gpu
def test_transcriber_defaults_to_cuda():
    transcriber = Transcriber()
    assert transcriber.model.device == "cuda"
    actual = transcriber.transcribe(DEMO / "train-demo/1/1/1-1-0103.opus").text
    assert actual == "THE OLD FISHERMAN ATE COFFEE YESTERDAY"


@pytest.mark.parametrize(
    ("model", "samples_per_frame"), [("tiny_wav2vec2", 320), ("tiny_parakeet", 1280)]
)
@pytest.mark.parametrize("seconds", [1 / 16000, 0.03, 5, 5.001, 12])
def test_transcribe_gives_ordered_times_within_any_duration(
    request, tmp_path, model, samples_per_frame, seconds
):
    transcriber = Transcriber(request.getfixturevalue(model), window=5)
    assert transcriber.model.samples_per_frame == samples_per_frame
    soundfile.write(tmp_path / "a.wav", make_noise(seconds), 16000)
    words = transcriber.transcribe(tmp_path / "a.wav").words
    times = [time for word in words for time in (word.start, word.end)]
    assert times == sorted(times) and all(0 <= time <= seconds for time in times)
    assert seconds < 1 or times[-1] > seconds - 0.5


def test_transcribe_array_matches_file_and_rejects_invalid_arrays(tiny_wav2vec2, tmp_path):
    transcriber = Transcriber(tiny_wav2vec2, channel=2)
    samples = (make_noise(4) * 2**15).astype(np.int16).reshape(-1, 2)
    soundfile.write(tmp_path / "a.wav", samples, 22050)
    expected = transcriber.transcribe(tmp_path / "a.wav")
    assert expected.words and transcriber.transcribe(samples, 22050) == replace(expected, path="")
    for arguments, message in [
        ((samples,), "sample_rate is required"),
        ((tmp_path / "a.wav", 22050), "must be None for a file"),
        ((samples, 16), "sample_rate must be a number"),
        ((samples[:0], 22050), "no samples"),
        ((samples[None], 22050), "channels"),
        ((samples.astype(int), 22050), "not int64"),
        ((samples * np.nan, 22050), "NaN"),
    ]:
        with pytest.raises(ValueError, match=message):
            transcriber.transcribe(*arguments)


def test_transcribe_does_not_load_the_whole_recording(tiny_wav2vec2, tmp_path):
    transcriber = Transcriber(tiny_wav2vec2, window=5, top_n=1)
    soundfile.write(tmp_path / "short.wav", make_noise(1), 16000)
    soundfile.write(tmp_path / "long.wav", make_noise(300), 16000)
    transcriber.transcribe(tmp_path / "short.wav")
    tracemalloc.start()
    transcriber.transcribe(tmp_path / "long.wav")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 300 * 16000 * 4 / 2


def test_transcribe_command_reports_bad_files_and_continues(run_transcribe):
    Path("text.wav").write_text("not audio")
    soundfile.write("empty.wav", [], 16000)
    soundfile.write("nan.wav", [0, np.nan], 16000, "FLOAT")
    bad = {"text.wav": "not audio", "missing.wav": "No such", "empty.wav": "no samples"}
    bad |= {"nan.wav": "NaN", ".": "directory"}
    status, out, err = run_transcribe("a.wav", *bad, "my talk.flac")
    assert status == 1 and err.pop() == "fltop transcribe: 5 of 7 files failed"
    assert [line.split("\t")[0] for line in out.splitlines()] == ["a.wav", "my talk.flac"]
    for line, (name, message) in zip(err, bad.items(), strict=True):
        assert name in line and message in line


def test_transcribe_command_warns_about_an_empty_transcript(run_transcribe):
    Path("lexicon.txt").write_text("LONG " + "A B " * 40 + "|")
    status, out, err = run_transcribe("a.wav", "--lexicon", "lexicon.txt")
    assert (status, out) == (0, "\n") and "no words" in err[0]


def test_transcribe_command_writes_consistent_formats_without_overwriting(run_transcribe):
    text = run_transcribe("a.wav")[1]
    assert text.strip() == json.loads(run_transcribe("a.wav", "--format", "json")[1])["text"] != ""
    arguments = "a.wav", "my talk.flac", "--format", "CTM", "--out", "out"
    assert run_transcribe(*arguments) == (0, "", [])
    assert Path("out/a.ctm").read_text().split()[4::6] == text.split()
    Path("out/my talk.ctm").write_text("edited")
    assert "--overwrite" in run_transcribe(*arguments)[2][0]
    assert Path("out/my talk.ctm").read_text() == "edited"
    run_transcribe(*arguments, "--overwrite")
    assert Path("out/my talk.ctm").read_text().startswith("my_talk 1 ")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("a.flac --out out", "the same name"),
        ("b/A.wav --format ctm", "the same name"),
        ("b.wav --format srt", "--out"),
        ("b.wav --format vtt", "--out"),
        ("--window 0", "window must be"),
        ("--channel 0", "channel must be"),
        ("--device gpu", "the device 'gpu'"),
        ("--model ./absent", "cannot load the model ./absent"),
        ("--lm absent.arpa", "absent.arpa"),
    ],
)
def test_transcribe_command_reports_an_error_in_one_line(run_transcribe, arguments, message):
    status, out, (line,) = run_transcribe("a.wav", *arguments.split())
    assert (status, out) == (1, "") and message in line


def test_transcribe_command_rejects_unusable_models_without_running_their_code(
    run_transcribe, tiny_wav2vec2
):
    for name in "headless", "pickled", "custom":
        shutil.copytree(tiny_wav2vec2, name)
    transformers.Wav2Vec2Model.from_pretrained(tiny_wav2vec2).save_pretrained("headless")
    Path("pickled/model.safetensors").unlink()
    torch.save({"lm_head.bias": MaliciousPickle()}, "pickled/pytorch_model.bin")
    Path("custom/custom.py").write_text("import os; os.mkdir('code_was_executed')")
    Path("custom/config.json").write_text(
        json.dumps({"model_type": "custom", "auto_map": {"AutoConfig": "custom.Config"}})
    )
    transformers.WhisperConfig().save_pretrained("whisper")
    for name, message in [
        ("headless", "lack lm_head"),
        ("pickled", "cannot load"),
        ("custom", "custom code"),
        ("whisper", "not a CTC model"),
    ]:
        status, _, (line,) = run_transcribe("a.wav", "--model", name)
        assert status == 1 and message in line and not Path("code_was_executed").exists()


def test_pretrained_model_names_outputs_that_have_no_token(tiny_wav2vec2):
    assert PretrainedModel(tiny_wav2vec2).tokens[-3:] == ["C", "<unused8>", "<unused9>"]


def test_transcribe_command_prints_help_and_names_the_missing_extra_without_torch():
    program = (
        "import sys; sys.modules.update(torch=None, av=None); from fltop.cli import main;"
        "main(['transcribe', 'a.wav']); main(['transcribe', '--help'])"
    )
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "--format" in process.stdout and "the transcribe extra" in process.stderr


def test_align_text_gives_times_of_transcribe_for_words_as_written(data):
    path = next((data / "LibriSpeech").rglob(f"{UTTERANCE_IDS[0]}.flac"))
    transcriber = Transcriber()
    expected = transcriber.transcribe(path).words
    lines = [f"{word.text.lower()}," for word in expected]
    actual = transcriber.align_text(path, "\n".join(lines))
    assert len(lines) > 1 and actual.text == " ".join(lines)
    assert [(line.text, line.start, line.end) for line in actual.lines] == [
        (line, word.start, word.end) for line, word in zip(lines, expected, strict=True)
    ]
    assert transcriber.align_text(np.zeros(5), "Too short.", 16000).text == "Too short."
