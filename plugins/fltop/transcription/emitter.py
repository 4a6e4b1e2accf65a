"""The emissions of a recording of any length, computed in overlapping windows."""

import os
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from fltop.files.text import FilePath
from fltop.pruning.emissions import Array
from fltop.runtime.validation import check_count, check_number
from fltop.transcription.transcript import Seconds
from fltop.transcription.windows import WindowLayout, WindowMerger, WindowSplitter

try:
    from fltop.transcription.audio import read_audio_blocks, resample_array
    from fltop.transcription.pretrained import PretrainedModel
except ModuleNotFoundError as error:
    raise ImportError(f"{error.name} is missing; it comes with the transcribe extra") from None

Audio = FilePath | Array
ProgressCallback = Callable[[Seconds], object]

_WINDOW_SECONDS_RANGE = 5, 300
_OVERLAP_FRACTION = 0.2


def get_audio_path(audio: Audio) -> str:
    return os.fspath(audio) if isinstance(audio, str | os.PathLike) else ""


class Emitter:
    """Runs `model` on `window` seconds at a time. `channel` and `track` are 1-based, or None."""

    def __init__(
        self, model: PretrainedModel, window: Seconds, channel: int | None, track: int | None = None
    ) -> None:
        check_number("window", window, *_WINDOW_SECONDS_RANGE)
        for name, value in ("channel", channel), ("track", track):
            if value is not None:
                check_count(name, value)
        self.model, self.channel, self.track = model, channel, track
        self.frame_seconds = model.samples_per_frame / model.sample_rate
        size = round(window / self.frame_seconds)
        overlap = round(size * _OVERLAP_FRACTION)
        # Windows are merged in the middle half of their overlap, where both have context.
        margin = overlap // 4
        self._layout = WindowLayout(size, size, size - overlap, overlap - margin, margin)

    def split_windows(self, blocks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        """Yield the model's inputs for one recording, from mono `blocks` at the model's rate."""
        splitter = WindowSplitter(self._layout, self.model.samples_per_frame)
        for block in blocks:
            yield from splitter.push(block)
        yield from splitter.flush()

    def merge_windows(self, window_emissions: Iterable[Array]) -> Iterator[Array]:
        """Yield each frame once, in (T, V) chunks, from the emissions of `split_windows`."""
        merger = WindowMerger(self._layout, self.model.blank)
        for emissions in window_emissions:
            yield from merger.push(emissions)
        yield from merger.flush()

    def stream_emissions(
        self,
        audio: Audio,
        sample_rate: int | None,
        consume: Callable[[np.ndarray], object],
        progress: ProgressCallback,
    ) -> Seconds:
        """Pass the emissions of `audio` to `consume` in (T, V) chunks, and return its duration.

        `sample_rate` and `progress` are as for `Transcriber.transcribe`.
        """
        model, sample_count = self.model, 0

        def read_with_progress() -> Iterator[np.ndarray]:
            nonlocal sample_count
            for block in self._read_blocks(audio, sample_rate):
                sample_count += len(block)
                progress(len(block) / model.sample_rate)
                yield block

        windows = self.split_windows(read_with_progress())
        try:
            for chunk in self.merge_windows(map(model.compute_emissions, windows)):
                consume(chunk)
            if not sample_count:
                raise ValueError("the recording contains no samples")
        except ValueError as error:
            raise ValueError(f"{get_audio_path(audio) or 'the array'}: {error}") from None
        return round(sample_count / model.sample_rate, 3)

    def _read_blocks(self, audio: Audio, sample_rate: int | None) -> Iterator[np.ndarray]:
        if isinstance(audio, str | os.PathLike):
            if sample_rate is not None:
                raise ValueError(f"sample_rate must be None for a file, not {sample_rate}")
            return read_audio_blocks(audio, self.model.sample_rate, self.channel, self.track)
        if sample_rate is None:
            raise ValueError("sample_rate is required for an array")
        return resample_array(audio, sample_rate, self.model.sample_rate, self.channel)
