"""Overlapping windows: splitting samples into a model's inputs, and merging its emissions.

Recordings and live audio differ only in their `WindowLayout`.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from fltop.pruning.emissions import Array

_SMOOTHING_FRAMES = 9


class WindowLayout(NamedTuple):
    """The positions of the windows, in frames.

    Attributes:
        first_size: the size of the first window. Later ones grow by `hop`, up to `max_size`.
        max_size: the size of a full window.
        hop: the distance between the ends of consecutive windows.
        lookahead: this many frames at the end of a window are held back until the next one.
        min_lookahead: this many of those are never used, except at the end of the audio.
    """

    first_size: int
    max_size: int
    hop: int
    lookahead: int
    min_lookahead: int

    def get_bounds(self, index: int) -> tuple[int, int]:
        """Return the first frame of window `index`, and the frame after its last."""
        stop = self.first_size + index * self.hop
        return max(stop - self.max_size, 0), stop


class WindowSplitter:
    """Buffers samples, and returns each window of `layout` as soon as it is complete."""

    def __init__(self, layout: WindowLayout, samples_per_frame: int) -> None:
        self._layout, self._samples_per_frame = layout, samples_per_frame
        self._blocks: list[np.ndarray] = []  # The samples from the start of the next window on.
        self._window_index = self._previous_stop = self.sample_count = 0

    def push(self, block: np.ndarray) -> Iterator[np.ndarray]:
        """Append the mono samples `block`, and yield the windows that it completes."""
        self._blocks.append(block)
        self.sample_count += len(block)
        while True:
            start, stop = self._get_sample_bounds()
            if self.sample_count < stop:
                return
            samples = np.concatenate(self._blocks)
            self._window_index, self._previous_stop = self._window_index + 1, stop
            self._blocks = [samples[self._get_sample_bounds()[0] - start :]]
            yield samples[: stop - start]

    def flush(self) -> Iterator[np.ndarray]:
        """Yield a last, shorter window, unless the previous one reached the end of the audio."""
        if self.sample_count > self._previous_stop:
            yield np.concatenate(self._blocks)

    def _get_sample_bounds(self) -> tuple[int, int]:
        start, stop = self._layout.get_bounds(self._window_index)
        return start * self._samples_per_frame, stop * self._samples_per_frame


class WindowMerger:
    """Returns each frame once, from the (T, V) emissions of consecutive windows of `layout`.

    The chunks are slices of the emissions, so tensors stay on their device.
    """

    def __init__(self, layout: WindowLayout, blank: int) -> None:
        self._layout, self._blank = layout, blank
        self._previous: Any = None
        self._previous_start = self._window_index = 0
        self._next_frame = 0  # The first frame that has not been returned.

    def push(self, emissions: Array) -> list[Array]:
        """Take the next window, and return the frames up to its lookahead, in up to two chunks."""
        start, stop = self._layout.get_bounds(self._window_index)
        chunks = []
        if self._previous is not None:
            chunks += self._take_frames(self._find_merge_frame(emissions, start))
        self._previous, self._previous_start = emissions, start
        self._window_index += 1
        return chunks + self._take_frames(stop - self._layout.lookahead)

    def flush(self) -> list[Array]:
        """Return the frames that the last window has held back."""
        if self._previous is None:
            return []
        return self._take_frames(self._previous_start + len(self._previous))

    def _take_frames(self, stop: int) -> list[Array]:
        offset = self._previous_start
        chunk = self._previous[self._next_frame - offset : stop - offset]
        self._next_frame += len(chunk)
        return [chunk] if len(chunk) else []

    def _find_merge_frame(self, current: Array, start: int) -> int:
        """Return the frame at which to switch to the window `current`, which begins at `start`.

        Two windows may emit a token one frame apart, and switching there would drop or duplicate
        it. So the frame is in a run where both predict blank.
        """
        previous = self._previous[start - self._previous_start :, self._blank]
        overlap = min(len(previous), len(current))
        blank_scores = np.minimum(
            previous[:overlap].tolist(), current[:overlap, self._blank].tolist()
        )
        first = self._next_frame - start
        stop = min(first + self._layout.lookahead - self._layout.min_lookahead, overlap)
        if first >= stop:
            return self._next_frame
        smoothed = np.convolve(blank_scores, np.hanning(_SMOOTHING_FRAMES), "same")
        return self._next_frame + int(smoothed[first:stop].argmax())
