"""From utterances to emissions: audio is read ahead, cut into windows, and run in batches."""

import hashlib
import shutil
import time
from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch

from fltop.corpus.outputs import compute_digest
from fltop.files.atomic import atomic_write
from fltop.runtime.process import format_error
from fltop.runtime.validation import logger
from fltop.transcription.emitter import Emitter, PretrainedModel
from fltop.transcription.transcript import Seconds, Utterance

Item = TypeVar("Item")

_GPU_BATCH_SECONDS = 200.0
_BATCHES_PER_BUFFER, _MAX_BUFFER_WINDOWS = 8, 4096  # A buffer is sorted by length as a whole.
_READ_AHEAD_BUFFERS = 2
# Half precision is used if it changes few best tokens in the first frames of speech.
_CALIBRATION_FRAMES, _MAX_CHANGED_FRACTION = 1000, 0.005
CHECKPOINT_DELAY_SECONDS = 15.0


@dataclass
class _Window:
    utterance: Utterance
    samples: np.ndarray | None  # None marks the end of `utterance`.
    emissions: torch.Tensor | None = None


class BatchRunner:
    """Runs `model` on batches of up to `batch_seconds` of audio, including padding.

    With `allow_half`, float16 is used if it agrees with float32 on the first batches. Both
    options default to what suits the model's device.
    """

    def __init__(
        self, model: PretrainedModel, batch_seconds: Seconds | None, allow_half: bool | None
    ) -> None:
        self._model, self._device_type = model, torch.device(model.device).type
        is_cuda = self._device_type == "cuda"
        if batch_seconds is None:  # On a CPU, a batch is no faster.
            batch_seconds = _GPU_BATCH_SECONDS if is_cuda else 0
        self.batch_samples = round(batch_seconds * model.sample_rate)
        self.uses_half = is_cuda if allow_half is None else allow_half
        self._compared_frames = self._changed_frames = 0

    def compute_emissions(self, inputs: list[np.ndarray]) -> list[torch.Tensor]:
        """Return the (T, V) emissions of each array of samples in `inputs`, on the device."""
        pending = sorted(range(len(inputs)), key=lambda index: -len(inputs[index]))
        results: dict[int, torch.Tensor] = {}
        while pending:
            length = len(inputs[pending[0]])
            batch = [
                index
                for index in pending[: max(self.batch_samples // length, 1)]
                if len(inputs[index]) == length or self._model.is_padding_invariant
            ]
            try:
                results.update(zip(batch, self._run_batch([inputs[i] for i in batch]), strict=True))
                del pending[: len(batch)]
            except torch.cuda.OutOfMemoryError:
                if len(batch) == 1:
                    raise MemoryError("the GPU is out of memory; reduce --window") from None
                self.batch_samples = len(batch) * length // 2
        return [results[index] for index in range(len(inputs))]

    def _run_batch(self, batch: list[np.ndarray]) -> list[torch.Tensor]:
        if not self.uses_half:
            return self._model.compute_batch_emissions(batch)
        with torch.autocast(self._device_type, torch.float16):
            half = self._model.compute_batch_emissions(batch)
        half_frames = torch.cat(half)
        has_overflowed = bool(half_frames.isnan().any())
        if self._compared_frames >= _CALIBRATION_FRAMES and not has_overflowed:
            return half
        full = self._model.compute_batch_emissions(batch)
        best_tokens = torch.cat(full).argmax(-1)
        self._compared_frames += int((best_tokens != self._model.blank).sum())
        self._changed_frames += int((best_tokens != half_frames.argmax(-1)).sum())
        max_changed = _MAX_CHANGED_FRACTION * max(self._compared_frames, _CALIBRATION_FRAMES)
        if has_overflowed or self._changed_frames > max_changed:
            logger.warning("float16 changes the output of %s, so float32 is used", self._model.name)
            self.uses_half = False
        return full


class WindowCheckpoints:
    """Saves the windows' emissions of a slow utterance, so that a killed job need not repeat it.

    They are in a hidden subdirectory of `directory`, until the utterance is finished. A file is
    found by the job's `settings` and the window's samples, so it is never stale.
    """

    def __init__(self, directory: Path | None, settings: dict[str, str]) -> None:
        self._directory, self._settings = directory, sorted(settings.items())

    def load_emissions(self, utterance: Utterance, samples: np.ndarray) -> torch.Tensor | None:
        directory = self._get_directory(utterance)
        if (
            directory
            and directory.exists()
            and (path := directory / _get_filename(samples)).exists()
        ):
            return torch.from_numpy(np.load(path, allow_pickle=False))
        return None

    def save_emissions(
        self, utterance: Utterance, samples: np.ndarray, emissions: torch.Tensor
    ) -> None:
        if directory := self._get_directory(utterance):
            directory.mkdir(exist_ok=True)
            with atomic_write(directory / _get_filename(samples)) as temporary:
                np.save(temporary, emissions.cpu().numpy())

    def remove_emissions(self, utterance: Utterance) -> None:
        if directory := self._get_directory(utterance):
            shutil.rmtree(directory, ignore_errors=True)

    def _get_directory(self, utterance: Utterance) -> Path | None:
        digest = compute_digest((self._settings, utterance.id))
        return self._directory and self._directory / f".windows-{digest}"


def _get_filename(samples: np.ndarray) -> str:
    return f"{hashlib.sha256(samples.tobytes()).hexdigest()[:32]}.npy"


def compute_corpus_emissions(
    audio: Iterable[tuple[Utterance, Iterator[np.ndarray]]],
    emitter: Emitter,
    runner: BatchRunner,
    checkpoints: WindowCheckpoints,
) -> Iterator[tuple[Utterance, Iterator[torch.Tensor]]]:
    """Yield each utterance of `audio` in order, with its emissions in (T, V) chunks on the device.

    The chunks raise ValueError if the utterance is unreadable.
    """

    def read_windows() -> Iterator[_Window]:
        for utterance, blocks in audio:
            try:
                for samples in emitter.split_windows(blocks):
                    yield _Window(
                        utterance, samples, checkpoints.load_emissions(utterance, samples)
                    )
            except (ValueError, OSError) as error:
                utterance.error = format_error(error)
            yield _Window(utterance, None)

    def compute_windows() -> Iterator[_Window]:
        buffers = _group_into_buffers(read_windows(), _BATCHES_PER_BUFFER * runner.batch_samples)
        for buffer in _read_ahead(buffers):
            pending = [
                (w, w.samples) for w in buffer if w.samples is not None and w.emissions is None
            ]
            results = runner.compute_emissions([samples for _, samples in pending])
            for (window, _), emissions in zip(pending, results, strict=True):
                window.emissions = emissions
            yield from buffer

    def extract_emissions(
        utterance: Utterance, windows: Iterable[_Window]
    ) -> Iterator[torch.Tensor]:
        deadline = time.monotonic() + CHECKPOINT_DELAY_SECONDS
        for window in windows:
            if window.samples is None or window.emissions is None:
                break
            if time.monotonic() >= deadline:
                checkpoints.save_emissions(utterance, window.samples, window.emissions)
            yield window.emissions.to(emitter.model.device)
        if utterance.error:
            raise ValueError(utterance.error)

    for utterance, windows in groupby(compute_windows(), lambda window: window.utterance):
        yield utterance, emitter.merge_windows(extract_emissions(utterance, windows))
        checkpoints.remove_emissions(utterance)


def _group_into_buffers(windows: Iterable[_Window], buffer_samples: int) -> Iterator[list[_Window]]:
    buffer, sample_count = [], 0
    for window in windows:
        buffer.append(window)
        sample_count += 0 if window.samples is None else len(window.samples)
        if sample_count >= buffer_samples or len(buffer) == _MAX_BUFFER_WINDOWS:
            yield buffer
            buffer, sample_count = [], 0
    if buffer:
        yield buffer


def _read_ahead(items: Iterator[Item]) -> Iterator[Item]:
    """Yield `items`, while a thread produces the following ones."""
    executor = ThreadPoolExecutor(1, "fltop-audio")
    try:
        futures = deque(executor.submit(next, items, None) for _ in range(_READ_AHEAD_BUFFERS))
        while (item := futures.popleft().result()) is not None:
            futures.append(executor.submit(next, items, None))
            yield item
    finally:
        executor.shutdown(cancel_futures=True)
