"""The audio of a corpus's utterances. A shell command runs only if the user allows it."""

import os
import subprocess
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import closing
from copy import deepcopy
from itertools import groupby
from typing import Any, BinaryIO

import numpy as np

from fltop.files.compressed import prefix_errors_with_path
from fltop.runtime.process import format_error
from fltop.transcription.audio import open_container, read_audio_blocks, resample_array
from fltop.transcription.emitter import Emitter
from fltop.transcription.transcript import Utterance

_MAX_OVERSHOOT_SECONDS = 0.5  # Of a segment past its recording, as in Kaldi's extract-segments.
_ROUNDING_SECONDS = 0.002
_OPUS_SAMPLE_RATES = 8000, 12_000, 16_000, 24_000, 48_000


def read_utterance_audio(
    utterances: Iterable[Utterance], emitter: Emitter, allow_commands: bool, needs_cuts: bool
) -> Iterator[tuple[Utterance, Iterator[np.ndarray]]]:
    """Yield each of `utterances`, in the order of `select_shard`, with its blocks of samples.

    The blocks raise ValueError or OSError if they are unreadable. After the last one, the
    utterance has a `duration` and, with `needs_cuts`, a `cut`.
    """
    for _, group in groupby(utterances, lambda utterance: (utterance.source, utterance.is_command)):
        with closing(_SourceReader(emitter, allow_commands, needs_cuts)) as reader:
            for utterance in group:
                yield utterance, reader.read_blocks(utterance)


class _SourceReader:
    """Reads the segments of one file or command. A command runs once for all of them."""

    def __init__(self, emitter: Emitter, allow_commands: bool, needs_cuts: bool) -> None:
        self._sample_rate, self._track = emitter.model.sample_rate, emitter.track
        self._allow_commands, self._needs_cuts = allow_commands, needs_cuts
        self._file: BinaryIO | None = None
        self._command_error: str | None = None

    def close(self) -> None:
        if self._file:
            self._file.close()

    def read_blocks(self, utterance: Utterance) -> Iterator[np.ndarray]:
        if utterance.error:
            raise ValueError(utterance.error)
        if not utterance.source:
            yield from self._load_cut(utterance)
            return
        with prefix_errors_with_path(utterance.source):
            file = self._open_source(utterance)
            start, duration, sample_count = utterance.start, utterance.duration, 0
            channel = utterance.source_channel
            for block in read_audio_blocks(
                file, self._sample_rate, channel, self._track, start=start, duration=duration
            ):
                sample_count += len(block)
                yield block
            seconds = sample_count / self._sample_rate
            if not seconds or seconds < (duration or 0) - _MAX_OVERSHOOT_SECONDS:
                end = start + (duration or 0)
                cause = f"ends before {end:g} s" if end else "contains no samples"
                raise ValueError(f"the recording {cause}")
        if self._needs_cuts and not utterance.cut:
            header = self._sample_rate, 1, 0.0
            if file.seekable():  # A pipe cannot be read again.
                header = _read_header(file, self._track)
            utterance.cut = _build_cut(utterance, seconds, *header)
        utterance.duration = round(seconds, 3)

    def _open_source(self, utterance: Utterance) -> BinaryIO:
        """Return the file of `utterance`, or the output of its command, at offset 0."""
        if self._file is None:
            source = utterance.source
            self._file = self._run_command(source) if utterance.is_command else open(source, "rb")  # noqa: SIM115
        if self._command_error:
            raise ValueError(self._command_error)
        if self._file.seekable():
            self._file.seek(0)
        return self._file

    def _run_command(self, command: str) -> BinaryIO:
        """Return the output of `command` in an unlinked file, which a killed job cannot leak."""
        self._check_source_type("command")
        file: Any = tempfile.TemporaryFile()  # noqa: SIM115
        file.raw.name = command  # Warnings about the audio show this name.
        process = subprocess.run(
            command, shell=True, stdin=subprocess.DEVNULL, stdout=file, stderr=subprocess.PIPE
        )
        if status := process.returncode:
            last_line = process.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            self._command_error = f"the command exited with status {status}: {last_line}"
        return file

    def _check_source_type(self, source_type: object) -> None:
        if source_type == "command" and not self._allow_commands:
            raise ValueError("the audio is a shell command; pass --allow-commands to run it")
        if source_type not in ("file", "command"):  # A "url" can be a command too, with "pipe:".
            raise ValueError(f"an audio source must be a file or a command, not {source_type!r}")

    def _load_cut(self, utterance: Utterance) -> Iterator[np.ndarray]:
        """Load a cut that is mixed, perturbed or in several files, which needs lhotse."""
        import lhotse

        for source_type in _find_source_types(utterance.cut):
            self._check_source_type(source_type)
        try:
            cut = lhotse.cut.set.deserialize_cut(deepcopy(utterance.cut))
            # The default backend puts the name of a .sph file in a shell command, unquoted.
            with lhotse.audio_backend("LibsndfileBackend"):
                samples = cut.load_audio()
        except Exception as error:  # lhotse's and libsndfile's errors share no base class.
            raise ValueError(f"lhotse cannot load the cut: {format_error(error)}") from None
        return resample_array(
            samples, cut.sampling_rate, self._sample_rate, utterance.source_channel
        )


def _build_cut(
    utterance: Utterance, seconds: float, sample_rate: int, channel_count: int, duration: float
) -> dict[str, Any]:
    """Return the serialized lhotse cut of `utterance`, of which `seconds` were read.

    The other arguments are from the header of its recording.
    """
    end = utterance.start + seconds
    # Some headers have no duration, or only an estimate.
    if end > duration + _ROUNDING_SECONDS or (
        utterance.duration is None and end < duration - _ROUNDING_SECONDS
    ):
        duration = end
    channels, sample_count = list(range(channel_count)), round(duration * sample_rate)
    source = {"type": "command", "channels": channels, "source": utterance.source}
    if not utterance.is_command:
        source |= {"type": "file", "source": os.path.abspath(utterance.source)}
    is_mono = bool(utterance.source_channel) or channel_count == 1
    return {
        "id": utterance.id,
        "start": utterance.start,
        "duration": round(min(seconds, sample_count / sample_rate - utterance.start), 8),
        "channel": (utterance.source_channel or 1) - 1 if is_mono else channels,
        "recording": {
            "id": utterance.recording_id,
            "sources": [source],
            "sampling_rate": sample_rate,
            "num_samples": sample_count,
            "duration": sample_count / sample_rate,
            "channel_ids": channels,
        },
        "type": "MonoCut" if is_mono else "MultiCut",
    }


def _find_source_types(value: object) -> Iterator[object]:
    """Yield the type of each audio source in a serialized cut, also of nested recordings."""
    if isinstance(value, dict):
        if "source" in value and "channels" in value:
            yield value.get("type")
        value = list(value.values())
    for item in value if isinstance(value, list | tuple) else []:
        yield from _find_source_types(item)


def _read_header(file: BinaryIO, track: int | None) -> tuple[int, int, float]:
    """Return the sample rate, the channel count and the duration (or 0) that lhotse finds."""
    file.seek(0)
    with open_container(file) as container:
        tracks = container.streams.audio
        stream: Any = tracks[track - 1] if track else container.streams.best("audio") or tracks[0]
        codec = stream.codec_context
        sample_rate, duration = codec.sample_rate, float((stream.duration or 0) * stream.time_base)
        if codec.name == "opus" and container.format.name == "ogg":
            # FFmpeg decodes Opus at 48 kHz, but libsndfile at the original rate in the header.
            original_rate = int.from_bytes(codec.extradata[12:16], "little")
            sample_rate = next((r for r in _OPUS_SAMPLE_RATES if r >= original_rate), sample_rate)
        return sample_rate, codec.layout.nb_channels, duration
