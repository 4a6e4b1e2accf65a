import io
import json
import re
import select
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import soundfile

from fltop.cli import main
from fltop.transcription import Transcriber

DEMO = Path(__file__).resolve().parents[2] / "recipes/librispeech/demo"
NOISE = np.random.default_rng(0).integers(-9000, 9000, (5 * 22050, 2), np.int16)


@pytest.fixture(scope="module")
def transcriber(tiny_wav2vec2):
    return Transcriber(tiny_wav2vec2, top_n=1)


@pytest.fixture
def run_captions(tiny_wav2vec2, monkeypatch, capsys):
    def run_main(data, *arguments):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(data))))
        capsys.readouterr()
        options = "--model", str(tiny_wav2vec2), "--top-n", "1", "--max-turn", "1.5"
        return main(["transcribe", "-", *options, *arguments]), *capsys.readouterr()

    return run_main


def feed_chunks(stream, chunks):
    updates = [stream.feed(chunk) for chunk in chunks]
    final = [word for update in updates for word in update.final]
    turns = [turn for update in updates for turn in update.turns]
    return final, updates[-1].tail, turns, stream.finish()


def test_stream_matches_offline_words_and_times_on_speech():
    transcriber = Transcriber()
    speech, rate = soundfile.read(DEMO / "train-demo/1/1/1-1-0103.opus")
    expected = transcriber.transcribe(speech, rate)
    samples = np.pad(speech, (0, round(4.4 * rate) - len(speech)))
    stream = transcriber.open_stream(rate, endpoint=0.5)
    final, tail, [turn], transcript = feed_chunks(stream, np.array_split(samples, 44))
    assert final == turn.words == transcript.words and not tail
    assert transcript.text == expected.text and transcript.duration == 4.4
    for actual_word, expected_word in zip(final, expected.words, strict=True):
        assert actual_word.start == pytest.approx(expected_word.start, abs=0.05)


@pytest.mark.parametrize("model", ["tiny_wav2vec2", "tiny_parakeet"])
@pytest.mark.parametrize("latency", [0.5, 2])
def test_stream_results_do_not_depend_on_chunk_sizes_or_axis_order(request, model, latency):
    transcriber = Transcriber(request.getfixturevalue(model), top_n=1)
    boundaries = [0, 1, 3, 50, 51, *np.sort(np.random.default_rng(0).integers(51, len(NOISE), 40))]
    chunks = np.split(NOISE, boundaries)
    transposed = [chunk.T for chunk in np.split(NOISE, boundaries[3:])]
    expected, *others = (
        feed_chunks(transcriber.open_stream(22050, latency=latency, max_turn=1.5), chunking)
        for chunking in ([NOISE], chunks, transposed)
    )
    assert others == [expected, expected]
    final, _, turns, transcript = expected
    assert final == transcript.words[: len(final)] and transcript.duration == 5
    assert turns and all(turn.words[-1].end - turn.words[0].start < 1.501 for turn in turns)


def test_stream_times_do_not_drift_in_an_hour(tiny_wav2vec2, monkeypatch):
    """The model is replaced by a detector of clicks, whose times are known exactly."""
    transcriber, rate = Transcriber(tiny_wav2vec2), 11025

    def detect_clicks(samples):
        peaks = samples[: len(samples) // 320 * 320].reshape(-1, 320).max(axis=1)[:-1]
        token_ids = np.where(peaks > 0.5, 5, np.where(np.roll(peaks, 5) > 0.5, 4, 0))
        return np.eye(10, dtype=np.float32)[token_ids] * 20 - 20

    monkeypatch.setattr(transcriber.model, "compute_emissions", detect_clicks)
    stream, period = transcriber.open_stream(rate), np.zeros(10 * rate + 7, np.float32)
    period[rate : rate + 20] = 1
    *_, transcript = feed_chunks(stream, [period] * 360)
    expected = 1 + np.arange(360) * len(period) / rate
    assert [word.start for word in transcript.words] == pytest.approx(expected, abs=0.021)


def test_stream_is_unchanged_by_a_rejected_chunk_and_closed_by_finish(transcriber):
    stream = transcriber.open_stream(22050)
    for chunk, message in [(NOISE * np.nan, "NaN"), (NOISE.astype(int), "int64"), (b"ab", "axes")]:
        with pytest.raises(ValueError, match=message):
            stream.feed(chunk)
    assert feed_chunks(stream, [NOISE]) == feed_chunks(transcriber.open_stream(22050), [NOISE])
    with pytest.raises(ValueError, match="has finished"):
        stream.feed(NOISE)
    assert transcriber.open_stream().finish().words == []


def test_stream_shorter_than_the_latency_matches_transcribe(transcriber):
    stream = transcriber.open_stream(22050, endpoint=None)
    assert stream.feed(NOISE[:30000]) == ([], [])
    assert stream.finish() == transcriber.transcribe(NOISE[:30000], 22050)


def test_set_hotwords_before_speech_matches_opening_with_them(tiny_wav2vec2):
    transcriber, hotwords = Transcriber(tiny_wav2vec2), {"AB": 50, "CA": 50}
    streams = [transcriber.open_stream(22050, hotwords=words) for words in (hotwords, None, None)]
    streams[1].set_hotwords(hotwords)
    expected, actual, unbiased = (feed_chunks(stream, [NOISE[:50000]]) for stream in streams)
    assert actual == expected != unbiased


@pytest.mark.parametrize("name", ["sample_rate", "latency", "endpoint", "max_turn"])
@pytest.mark.parametrize("value", [0, float("nan"), "2"])
def test_open_stream_rejects_an_invalid_argument(transcriber, name, value):
    with pytest.raises(ValueError, match=f"{name} must be a number from"):
        transcriber.open_stream(**{name: value})


def test_captions_have_the_turns_of_the_stream_in_each_format(transcriber, run_captions):
    *_, turns, transcript = feed_chunks(transcriber.open_stream(22050, max_turn=1.5), [NOISE])
    last_turn = replace(transcript, words=transcript.words[sum(len(t.words) for t in turns) :])
    expected = [turn.text for turn in [*turns, last_turn]]

    def run_format(name):
        flags = "--sample-rate", "22050", "--channels", "2", "--format", name
        return run_captions(NOISE.tobytes() + b"\0", *flags)[1]

    assert len(expected) > 2 and run_format("text").splitlines() == expected
    assert [json.loads(line)["text"] for line in run_format("json").splitlines()] == expected
    assert run_format("kaldi").splitlines()[1] == f"stdin-000002 {expected[1]}"
    numbers = re.findall(r"(?m)^\d+$", run_format("srt"))
    assert len(numbers) > 2 and numbers == [str(index + 1) for index in range(len(numbers))]
    assert run_format("vtt").rfind("WEBVTT") == 0


def test_captions_decode_a_file_with_a_header_and_reject_empty_input(run_captions):
    soundfile.write(file := io.BytesIO(), NOISE, 22050, format="WAV")
    raw = run_captions(NOISE.tobytes(), "--sample-rate=22050", "--channels=2", "--channel=2")
    assert raw[1].strip() and run_captions(file.getvalue(), "--channel=2")[:2] == raw[:2]
    status, _, error = run_captions(b"")
    assert status == 1 and "no samples" in error


def test_captions_appear_before_the_input_ends_and_survive_an_interrupt(tiny_wav2vec2):
    command = [sys.executable, "-m", "fltop", "transcribe", "-", "--model", tiny_wav2vec2]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([*command, "--format=json", "--max-turn=0.5"], **pipes) as process:
        process.stdin.write(NOISE[:32000, 0].tobytes())
        assert select.select([process.stdout], [], [], 120)[0]
        process.send_signal(signal.SIGINT)
        last_turn = json.loads(process.communicate()[0].splitlines()[-1])
    assert process.returncode == 130 and last_turn["words"][-1]["end"] > 1.5
