"""Live audio: samples in chunks of any size, to final and tentative words with times in seconds."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from fltop.alignment.words import Word
from fltop.decoder.decoder import Decoder
from fltop.decoder.results import Hypothesis
from fltop.options import HotwordSource
from fltop.pruning.emissions import Array
from fltop.runtime.threads import create_fork_safe_lock
from fltop.runtime.validation import check_number
from fltop.transcription.audio import MonoResampler, check_sample_rate
from fltop.transcription.emitter import Emitter
from fltop.transcription.transcript import (
    Seconds,
    TimedWord,
    Transcript,
    build_transcript,
    convert_word,
)
from fltop.transcription.windows import WindowLayout, WindowMerger, WindowSplitter
from fltop.vocabulary.normalization import is_unspaced

_LATENCY_RANGE = 0.5, 60
_TURN_SECONDS_RANGE = 0.1, 86_400
_LOOKAHEAD_FRACTION = 0.4  # Of the latency. The rest is the hop between windows.
_LEFT_CONTEXT_SECONDS = 4.0


class _FinalAndTail(NamedTuple):
    final: list[TimedWord]
    tail: list[TimedWord]


class AudioUpdate(_FinalAndTail):
    """What `AudioStream.feed` returns. It unpacks as the pair `final, tail`.

    Attributes:
        final: the words that have just become final. Each is reported once.
        tail: the tentative words after them. It replaces the previous tail.
        turns: the turns that have just ended. The `duration` of each is the time at which it ends.

    Example:
        final, tail = stream.feed(samples)
    """

    turns: Sequence[Transcript] = ()


class AudioStream:
    """A recording whose samples arrive in chunks. `Transcriber.open_stream` creates it.

    Its results do not depend on the chunk sizes.

    Example:
        stream = transcriber.open_stream(sample_rate=48000)
        for samples in microphone:
            print(stream.feed(samples).final)
        print(stream.finish().text)
    """

    def __init__(
        self,
        emitter: Emitter,
        decoder: Decoder,
        sample_rate: int,
        latency: Seconds,
        endpoint: Seconds | None,
        max_turn: Seconds | None,
        hotwords: HotwordSource | None,
    ) -> None:
        check_sample_rate(sample_rate)
        model, frame_seconds = emitter.model, emitter.frame_seconds
        layout = _create_layout(latency, frame_seconds)
        self._stream = decoder.stream(
            hotwords=hotwords,
            endpoint=_convert_to_frames("endpoint", endpoint, frame_seconds),
            max_turn=_convert_to_frames("max_turn", max_turn, frame_seconds),
        )
        self._emitter, self._sample_rate = emitter, sample_rate
        self._resampler = MonoResampler(model.sample_rate, emitter.channel)
        self._splitter = WindowSplitter(layout, model.samples_per_frame)
        self._merger = WindowMerger(layout, model.blank)
        self._tail: list[TimedWord] = []
        self._last_final_text = ""
        self._is_open, self._lock = True, create_fork_safe_lock()

    @property
    def duration(self) -> Seconds:
        """The duration of the audio so far."""
        return round(self._splitter.sample_count / self._emitter.model.sample_rate, 3)

    def feed(self, samples: Array) -> AudioUpdate:
        """Transcribe the next samples. If they are rejected, the stream is unchanged.

        Args:
            samples: any number of samples, in the forms that `Transcriber.transcribe` takes.
        """
        with self._lock:
            self._check_open()
            blocks = self._resampler.resample_chunk(samples, self._sample_rate)
            self._is_open = False  # An exception from here on loses a part of the chunk.
            update = self._decode_blocks(blocks)
            self._is_open = True
            return update

    def set_hotwords(self, hotwords: HotwordSource) -> None:
        """Replace the hotwords from the next turn on. An empty list removes them."""
        with self._lock:
            self._check_open()
            self._stream.set_hotwords(hotwords)

    def finish(self) -> Transcript:
        """End the stream, and return the transcript of all its audio."""
        with self._lock:
            self._check_open()
            self._is_open = False
            self._decode_blocks(self._resampler.flush())
            for window in self._splitter.flush():
                self._decode_window(window)
            for chunk in self._merger.flush():
                self._stream.feed(chunk)
            return self._build_transcript(self._stream.finish()[0], self.duration)

    def _check_open(self) -> None:
        if not self._is_open:
            raise ValueError("the stream has finished or failed; open_stream() opens another")

    def _decode_blocks(self, blocks: Iterable[np.ndarray]) -> AudioUpdate:
        final, turns = [], []
        for block in blocks:
            for window in self._splitter.push(block):
                new_words, new_turns = self._decode_window(window)
                final += new_words
                turns += new_turns
        update = AudioUpdate(final, self._tail.copy())
        update.turns = turns
        return update

    def _decode_window(self, window: np.ndarray) -> tuple[list[TimedWord], list[Transcript]]:
        """Decode the new frames of `window`; return the new final words and the ended turns."""
        final, turns = [], []
        for chunk in self._merger.push(self._emitter.model.compute_emissions(window)):
            update = self._stream.feed(chunk)
            words = self._convert_words(update.final + update.tail)
            final += words[: len(update.final)]
            self._tail = words[len(update.final) :]
            self._last_final_text = final[-1].text if final else self._last_final_text
            decoded_seconds = round(self._stream.frames * self._emitter.frame_seconds, 3)
            for best, *_ in update.turns:
                turn = self._build_transcript(best, decoded_seconds)
                next_starts = (word.start for word in words if word.start > turn.words[-1].start)
                turns.append(replace(turn, duration=next(next_starts, decoded_seconds)))
        return final, turns

    def _convert_words(self, words: list[Word]) -> list[TimedWord]:
        """Convert the `words` that follow the last final one. Their scripts decide the spaces."""
        timed_words, previous = [], self._last_final_text
        for word in words:
            has_space = bool(previous) and not any(map(is_unspaced, previous[-1] + word.text[:1]))
            timed_words.append(
                convert_word(word, self._emitter.frame_seconds, self.duration, has_space)
            )
            previous = word.text
        return timed_words

    def _build_transcript(self, hypothesis: Hypothesis, duration: Seconds) -> Transcript:
        emitter = self._emitter
        return build_transcript(hypothesis, emitter.frame_seconds, duration, "", emitter.channel)


def _create_layout(latency: Seconds, frame_seconds: Seconds) -> WindowLayout:
    """Return windows that pass each frame to the decoder within `latency` seconds of audio."""
    check_number("latency", latency, *_LATENCY_RANGE)
    latency_frames = int(round(latency / frame_seconds, 6))
    lookahead = round(_LOOKAHEAD_FRACTION * latency_frames)
    max_size = latency_frames + round(_LEFT_CONTEXT_SECONDS / frame_seconds)
    hop = latency_frames - lookahead
    return WindowLayout(latency_frames, max_size, hop, lookahead, lookahead // 2)


def _convert_to_frames(name: str, seconds: Seconds | None, frame_seconds: Seconds) -> int | None:
    if seconds is None:
        return None
    check_number(name, seconds, *_TURN_SECONDS_RANGE)
    return max(int(round(seconds / frame_seconds, 6)), 1)
