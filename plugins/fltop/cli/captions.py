"""`fltop transcribe -`: live captions for the audio on standard input."""

import argparse
import io
import logging
import re
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from fltop import transcription
from fltop.runtime.validation import check_count
from fltop.transcription.transcript import (
    FORMATTERS,
    TimedWord,
    Transcript,
    format_srt,
    replace_unprintable,
)

if TYPE_CHECKING:
    from fltop.transcription import Transcriber

_RECORDING_ID = "stdin"
_READ_BYTES = 1 << 14
_MAX_CHANNELS = 8
# The signatures of WAV, AIFF, AU, FLAC, Ogg, tagged MP3, Matroska and MP4 files.
_FILE_SIGNATURE = re.compile(rb"RIFF|FORM|\.snd|fLaC|OggS|ID3[\2-\4]\0|\x1aE\xdf\xa3|(?s:....)ftyp")

_log = logging.getLogger("fltop")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group(
        "live audio", "The input - is raw 16-bit little-endian audio on standard input."
    ).add_argument
    add("--sample-rate", type=int, default=16000, metavar="HZ", help="default: %(default)s")
    add("--channels", type=int, default=1, metavar="N", help="interleaved (default: %(default)s)")
    for flag, default, meaning in [
        ("--latency", transcription.DEFAULT_LATENCY_SECONDS, "the delay until audio is decoded"),
        ("--endpoint", transcription.DEFAULT_ENDPOINT_SECONDS, "the pause that ends a turn"),
        ("--max-turn", transcription.DEFAULT_MAX_TURN_SECONDS, "the maximum duration of a turn"),
    ]:
        help_text = f"{meaning} (default: %(default)s)"
        add(flag, type=float, default=default, metavar="SECONDS", help=help_text)


def caption_standard_input(transcriber: "Transcriber", args: argparse.Namespace) -> None:
    """Write the transcript of standard input to standard output, while the audio arrives."""
    from fltop.transcription.audio import read_audio_blocks

    if sys.stdin is None or sys.stdin.isatty():
        raise ValueError("the input - needs audio on standard input, from a pipe or a file")
    file, emitter = sys.stdin.buffer, transcriber.emitter
    assert isinstance(file, io.BufferedReader)
    chunks: Iterator[np.ndarray]
    if _FILE_SIGNATURE.match(file.peek()):  # As raw samples, a file would give nonsense.
        sample_rate = emitter.model.sample_rate
        blocks = read_audio_blocks(file, sample_rate, emitter.channel, emitter.track)
        # The stream selects `channel` again, so each channel up to it gets the same samples.
        chunks = (np.tile(block[:, None], emitter.channel or 1) for block in blocks)
    else:
        check_count("channels", args.channels, _MAX_CHANNELS)
        sample_rate, chunks = args.sample_rate, _read_raw_chunks(file, args.channels)
    stream = transcriber.open_stream(
        sample_rate, latency=args.latency, endpoint=args.endpoint, max_turn=args.max_turn
    )
    writer = _CaptionWriter(args.format)
    with _defer_interrupt() as interrupts:
        for chunk in chunks:
            update = stream.feed(chunk)
            writer.write_update(update.final, update.turns)
            if interrupts:
                break
    transcript = stream.finish()
    if not transcript.duration:
        raise ValueError("standard input contains no samples")
    if not transcript.words:
        _log.warning("no words were recognized; check --sample-rate and --channels")
    writer.write_remainder(transcript)
    if interrupts:
        raise KeyboardInterrupt


def _read_raw_chunks(file: io.BufferedReader, channel_count: int) -> Iterator[np.ndarray]:
    """Yield the (sample count, `channel_count`) int16 samples of `file` as soon as they arrive."""
    pending, frame_bytes = b"", 2 * channel_count
    while data := file.read1(_READ_BYTES):
        pending += data
        size = len(pending) - len(pending) % frame_bytes
        yield np.frombuffer(pending[:size], "<i2").astype(np.int16).reshape(-1, channel_count)
        pending = pending[size:]


@contextmanager
def _defer_interrupt() -> Iterator[list[int]]:
    """Record the first Ctrl-C in the yielded list, so that the last words are not lost."""
    interrupts: list[int] = []

    def record_interrupt(number: int, _frame: object) -> None:
        interrupts.append(number)
        signal.signal(signal.SIGINT, previous_handler)

    previous_handler = signal.signal(signal.SIGINT, record_interrupt)
    try:
        yield interrupts
    finally:
        signal.signal(signal.SIGINT, previous_handler)


class _CaptionWriter:
    """Prints text word by word with one line per turn, and the other formats turn by turn."""

    def __init__(self, format_name: str) -> None:
        self._format_name = format_name
        self._open_word_count = 0  # The final words of the current turn.
        self._ended_word_count = self._turn_count = self._cue_count = 0

    def write_update(self, final: list[TimedWord], turns: Sequence[Transcript]) -> None:
        for turn in turns:
            final = final[len(turn.words) - self._open_word_count :]
            self._write_turn(turn)
        self._write_words(final)

    def write_remainder(self, transcript: Transcript) -> None:
        """Write the words of the whole stream's `transcript` that are in no ended turn."""
        words = transcript.words[self._ended_word_count :]
        if words or not self._turn_count:
            self._write_turn(replace(transcript, words=words))

    def _write_words(self, words: list[TimedWord]) -> None:
        for word in words:
            if self._format_name == "text":
                space = " " * (word.follows_space and self._open_word_count > 0)
                print(space + replace_unprintable(word.text), end="", flush=True)
            self._open_word_count += 1

    def _write_turn(self, turn: Transcript) -> None:
        self._write_words(turn.words[self._open_word_count :])
        self._open_word_count, self._turn_count = 0, self._turn_count + 1
        self._ended_word_count += len(turn.words)
        # In Kaldi's format each line is an utterance, which needs an id of its own.
        suffix = f"-{self._turn_count:06}" * (self._format_name == "kaldi")
        turn = replace(turn, path=_RECORDING_ID + suffix)
        if self._format_name == "text":
            output = "\n"
        elif self._format_name == "srt":
            output = format_srt(turn, self._cue_count + 1)
            self._cue_count += output.count(" --> ")
        else:
            output = FORMATTERS[self._format_name](turn)
        print(output.removeprefix("WEBVTT\n\n" * (self._turn_count > 1)), end="", flush=True)
