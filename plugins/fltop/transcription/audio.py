"""Audio files and arrays, as blocks of mono float32 samples at a model's sample rate."""

import os
from collections.abc import Iterable, Iterator
from contextlib import nullcontext, suppress
from itertools import chain
from typing import Any, BinaryIO

import av
import numpy as np

from fltop.files.text import FilePath
from fltop.runtime.validation import check_count, check_number, logger

_SAMPLE_RATE_RANGE = 1000, 1_000_000
_BLOCK_SAMPLES = 1 << 16
_MAX_CHANNELS = 64
_MAX_SPEAKER_CHANNELS = 8  # A longer axis of a stream's chunk is taken to be time.
# Smaller differences between the timestamps and the sample count are jitter, in seconds.
_MIN_GAP_SECONDS, _MIN_OVERLAP_SECONDS = 0.03, 0.05
# Larger ones are a reset of the clock, as in concatenated files.
_MAX_GAP_SECONDS, _MAX_OVERLAP_SECONDS = 3600, 0.5
_MAX_DROPPED_FRACTION = 0.01  # Exceeds any clock's drift. Wrong timestamps must not cost speech.
_MAX_CONSECUTIVE_DEMUX_ERRORS = 1000
_SEEK_PREROLL_SECONDS = 0.5  # Lossy codecs need some earlier packets to decode a sample.
# Polarity is decided for each block, from a covariance that decays by this factor per block.
_POLARITY_BLOCK_SECONDS, _POLARITY_DECAY, _INVERTED_CORRELATION = 0.1, 0.8, -0.7
# A WAV that was written to a pipe declares at least this size, since the true one was unknown.
_WAV_PLACEHOLDER_SIZE = 2**31 - 2**16
_OGG_MAX_PAGE_BYTES, _OGG_END_OF_STREAM_FLAG = 65_307, 4


def read_audio_blocks(
    source: FilePath | BinaryIO,
    sample_rate: int,
    channel: int | None = None,
    track: int | None = None,
    *,
    start: float = 0.0,
    duration: float | None = None,
) -> Iterator[np.ndarray]:
    """Yield the audio of an audio or video file, on the clock of its container.

    For a truncated or corrupt file, the readable part is yielded and a warning is logged.

    Args:
        source: a path, or a file that is open in binary mode.
        sample_rate: the sample rate of the result, in Hz.
        channel: the 1-based channel. None selects the mean of all channels.
        track: the 1-based audio track. None selects the file's default track.
        start, duration: the segment to read, in seconds. By default it ends with the file.
    """
    with (
        open(source, "rb") if isinstance(source, str | os.PathLike) else nullcontext(source)
    ) as file:
        is_truncated = file.seekable() and _detect_truncation(file)
        try:
            with open_container(file) as container:
                reader = _TrackReader(container, track, str(getattr(file, "name", "the audio")))
                frames = reader.read_frames(start if file.seekable() else 0.0)
                offset = None  # Of the next block from `start`, in samples.
                stop = None if duration is None else round(duration * sample_rate)
                for block in MonoResampler(sample_rate, channel).resample_all(frames):
                    if offset is None:
                        offset = round((reader.start - start) * sample_rate)
                    yield block[max(-offset, 0) : None if stop is None else stop - offset]
                    offset += len(block)
                    if stop is not None and offset >= stop:
                        break
                reader.report_damage(is_truncated)
        except av.FFmpegError as error:
            raise ValueError(f"damaged, or not audio or video ({error.strerror})") from None


def open_container(file: BinaryIO) -> av.container.InputContainer:
    # With no protocols allowed, a playlist cannot make FFmpeg open other files or URLs.
    return av.open(file, "r", container_options={"protocol_whitelist": "none"})


def resample_array(
    samples: Any, source_rate: float, target_rate: int, channel: int | None = None
) -> Iterator[np.ndarray]:
    """Yield the array or tensor `samples` in blocks, from `source_rate` to `target_rate` Hz.

    If `samples` has two axes, the shorter is the channels. `channel` is as for `read_audio_blocks`.
    """
    check_sample_rate(source_rate)
    samples = _validate_samples(samples)
    samples = samples.T if 0 < len(samples) < samples.shape[1] else samples
    return MonoResampler(target_rate, channel).resample_all(_make_frames(samples, source_rate))


def check_sample_rate(sample_rate: float) -> None:
    check_number("sample_rate", sample_rate, *_SAMPLE_RATE_RANGE)


class MonoResampler:
    """Converts consecutive pieces of audio to mono float32 blocks at `sample_rate` Hz.

    The result does not depend on the sizes of the pieces. `channel` is as for `read_audio_blocks`.
    """

    def __init__(self, sample_rate: int, channel: int | None) -> None:
        self._sample_rate, self._channel = sample_rate, channel
        self._resampler: av.AudioResampler | None = None
        self._input_format: tuple[str, str, int] | None = None
        self._covariance: np.ndarray | float = 0.0
        self._is_channels_first: bool | None = None

    def resample_all(self, frames: Iterable[av.AudioFrame]) -> Iterator[np.ndarray]:
        for frame in frames:
            yield from self._resample_frame(frame)
        yield from self.flush()

    def resample_chunk(self, samples: Any, source_rate: float) -> Iterator[np.ndarray]:
        """Validate the next array or tensor of a stream, and return an iterator over its blocks.

        A chunk may have fewer samples than channels, so the first longer one fixes the axes' order.
        """
        samples = _validate_samples(samples)
        is_channels_first = self._is_channels_first
        if is_channels_first is None and max(samples.shape) > _MAX_SPEAKER_CHANNELS:
            is_channels_first = 0 < len(samples) < samples.shape[1]
        samples = samples.T if is_channels_first else samples
        if samples.size:
            _check_channels(samples.shape[1], self._channel)
            self._is_channels_first = is_channels_first
        return chain.from_iterable(map(self._resample_frame, _make_frames(samples, source_rate)))

    def flush(self) -> list[np.ndarray]:
        """Return the samples that the filter still holds."""
        frames = self._resampler.resample(None) if self._resampler else []
        self._resampler, self._input_format = None, None
        return list(map(self._convert_to_mono, frames))

    def _resample_frame(self, frame: av.AudioFrame) -> Iterator[np.ndarray]:
        input_format = frame.format.name, frame.layout.name, frame.sample_rate
        # A broadcast or a concatenated file can change its format mid-stream.
        if self._resampler is None or input_format != self._input_format:
            yield from self.flush()
            _check_channels(frame.layout.nb_channels, self._channel)
            is_mixed = self._channel is None and frame.layout.nb_channels > 1
            block_samples = round(_POLARITY_BLOCK_SECONDS * self._sample_rate) if is_mixed else None
            self._resampler = av.AudioResampler(
                "flt", rate=self._sample_rate, frame_size=block_samples, threads=1
            )
            self._input_format, self._covariance = input_format, 0.0
        yield from map(self._convert_to_mono, self._resampler.resample(frame))

    def _convert_to_mono(self, frame: av.AudioFrame) -> np.ndarray:
        samples = frame.to_ndarray().reshape(frame.samples, -1)
        _check_finite(samples)
        if self._channel is not None or samples.shape[1] == 1:
            return samples[:, (self._channel or 1) - 1].copy()
        # A channel that is the inverse of an earlier one is negated, or the two would cancel.
        precise = samples.astype(np.float64)
        covariance = self._covariance = _POLARITY_DECAY * self._covariance + precise.T @ precise
        deviations, signs = np.sqrt(covariance.diagonal()), np.ones(len(covariance), np.float32)
        for index in range(1, len(signs)):
            limits = _INVERTED_CORRELATION * deviations[index] * deviations[:index]
            signs[index] = -1 if (signs[:index] * covariance[index, :index] < limits).any() else 1
        return samples @ (signs / len(signs))


def _validate_samples(samples: Any) -> np.ndarray:
    """Return the array or tensor `samples` as an array with two axes."""
    samples = np.asarray(samples.numpy(force=True) if hasattr(samples, "detach") else samples)
    if samples.ndim == 1:
        samples = samples[:, None]
    if samples.ndim != 2 or min(samples.shape) > _MAX_CHANNELS:
        raise ValueError(
            f"samples must have 1 or 2 axes and at most {_MAX_CHANNELS} channels, "
            f"not the shape {samples.shape}"
        )
    if samples.dtype.kind != "f" and samples.dtype not in (np.uint8, np.int16, np.int32):
        raise ValueError(f"samples must be floats, int16, int32 or uint8, not {samples.dtype}")
    _check_finite(samples)
    return samples


def _check_finite(samples: np.ndarray) -> None:
    if not np.isfinite(samples).all():
        raise ValueError("the audio contains NaN or infinite samples")


def _check_channels(channel_count: int, channel: int | None) -> None:
    check_count("the number of channels", channel_count, _MAX_CHANNELS)
    if channel is not None and channel > channel_count:
        raise ValueError(f"channel must be from 1 to {channel_count}, not {channel}")


def _make_frames(samples: np.ndarray, sample_rate: float) -> Iterator[av.AudioFrame]:
    """Yield the (sample count, channel count) array `samples` in frames of bounded size."""
    for start in range(0, len(samples) if samples.size else 0, _BLOCK_SAMPLES):
        yield _make_frame(samples[start : start + _BLOCK_SAMPLES], round(sample_rate))


def _make_frame(samples: np.ndarray, sample_rate: int) -> av.AudioFrame:
    av_format = {"uint8": "u8", "int16": "s16", "int32": "s32"}.get(samples.dtype.name, "flt")
    packed = np.ascontiguousarray(samples, np.float32 if av_format == "flt" else None)
    frame = av.AudioFrame.from_ndarray(
        packed.reshape(1, -1), av_format, f"{samples.shape[1]} channels"
    )
    frame.sample_rate = sample_rate
    return frame


class _TrackReader:
    """Decodes one audio `track` of `container`. `name` stands for the file in warnings."""

    def __init__(self, container: Any, track: int | None, name: str) -> None:
        self._container, self._name = container, name
        self._stream = stream = _select_track(container, track, name)
        # Other formats' encoders often write wrong checksums.
        if stream.codec_context.name == "flac":
            stream.codec_context.options = {"err_detect": "crccheck+explode"}
        self.start = 0.0  # The time of the first frame that is yielded, in seconds.
        self._position = 0.0  # The time of the next one.
        self._first_damage_time: float | None = None
        self._is_at_end = False

    def read_frames(self, start: float) -> Iterator[av.AudioFrame]:
        """Yield contiguous frames from `start` seconds or earlier.

        The sample count follows the timestamps: gaps become silence, and overlaps are dropped.
        """
        container, stream = self._container, self._stream
        origin = (container.start_time or 0) / av.time_base  # The timestamp of position 0.
        declared_end = container.duration / av.time_base if container.duration else np.inf
        if has_seeked := start > _SEEK_PREROLL_SECONDS:
            target = origin + start - _SEEK_PREROLL_SECONDS
            with suppress(av.FFmpegError):  # As past the end. Reading on finds the same audio.
                container.seek(int(target / stream.time_base), stream=stream)
        dropped_seconds = 0.0
        for frame in self._decode_packets():
            if has_seeked:
                self.start = self._position = min((frame.time or 0) - origin, start)
                has_seeked, self._first_damage_time = False, None
            frame_seconds = frame.samples / frame.sample_rate
            gap = 0.0 if frame.time is None else frame.time - origin - self._position
            # A corrupt timestamp must not insert much silence beyond the end of the file.
            max_gap = min(_MAX_GAP_SECONDS, max(declared_end - self._position, 0) + 1)
            if not -_MAX_OVERLAP_SECONDS < gap < max_gap:
                origin += gap
            elif gap > _MIN_GAP_SECONDS:
                if self._position:  # A late start is not damage.
                    self._record_damage()
                shape = round(gap * frame.sample_rate), frame.layout.nb_channels
                yield from _make_frames(np.broadcast_to(np.float32(0), shape), frame.sample_rate)
                self._position += shape[0] / frame.sample_rate
            elif (
                gap < -max(_MIN_OVERLAP_SECONDS, frame_seconds / 2)
                and dropped_seconds < _MAX_DROPPED_FRACTION * self._position
            ):
                dropped_seconds += frame_seconds
                continue
            self._position += frame_seconds
            frame.pts = None  # The frames are contiguous, so the resampler needs no timestamps.
            yield frame
        self._is_at_end = True

    def _decode_packets(self) -> Iterator[av.AudioFrame]:
        """Yield the frames of all packets that can be read. FFmpeg's errors have many classes."""
        demux_error_count = 0
        while demux_error_count < _MAX_CONSECUTIVE_DEMUX_ERRORS:
            try:  # A failed iterator cannot be resumed, but a new one continues where it stopped.
                for packet in self._container.demux(self._stream):
                    demux_error_count = 0
                    try:
                        frames = packet.decode()
                    except av.FFmpegError:
                        self._record_damage()
                        continue
                    for frame in frames:
                        check_number("the sample rate", frame.sample_rate, *_SAMPLE_RATE_RANGE)
                        yield frame
                return
            except av.FFmpegError:
                demux_error_count += 1
                self._record_damage()

    def _record_damage(self) -> None:
        if self._first_damage_time is None:
            self._first_damage_time = self._position

    def report_damage(self, is_truncated: bool) -> None:
        """Warn about the part that was read. `is_truncated` is what the file's header shows."""
        container, stream, end = self._container, self._stream, self._position
        damage_time = self._first_damage_time
        if damage_time is not None and not end:
            raise ValueError("damaged, or not audio or video")
        if stream.duration:
            declared_end = float(stream.duration * stream.time_base)
        else:
            declared_end = (container.duration or 0) / av.time_base * (len(container.streams) == 1)
        # The tolerance is for formats that declare only an estimate of their duration.
        if self._is_at_end and end and (is_truncated or end < 0.95 * declared_end - 0.1):
            logger.warning("%r seems truncated after %.1f s", self._name, end)
        elif damage_time is not None:
            logger.warning(
                "%r has a gap in its audio at %.1f s, and may be damaged", self._name, damage_time
            )


def _select_track(container: Any, track: int | None, name: str) -> Any:
    """Return the stream of the 1-based audio `track`, or the default one with a warning."""
    if not (streams := list(container.streams.audio)):
        raise ValueError("the file has no audio stream")
    if track is not None:
        check_count("track", track, len(streams))
    stream = streams[track - 1] if track else container.streams.best("audio") or streams[0]
    if stream.codec_context is None:
        raise ValueError(f"FFmpeg has no decoder for audio track {streams.index(stream) + 1}")
    if track is None and len(streams) > 1:
        descriptions = [_describe_track(*entry) for entry in enumerate(streams, 1)]
        selected = descriptions.pop(streams.index(stream))
        message = "%r: reading audio track %s; --track or track= selects another: %s"
        logger.warning(message, name, selected, ", ".join(descriptions))
    return stream


def _describe_track(number: int, stream: Any) -> str:
    labels = " ".join(filter(None, [stream.language, stream.metadata.get("title")]))
    return f"{number} ({labels!r})" if labels else str(number)


def _detect_truncation(file: BinaryIO) -> bool:
    """Check a WAV or Ogg `file`, for which FFmpeg reports the duration of the remaining data."""
    header, size = file.read(8), file.seek(0, os.SEEK_END)
    file.seek(max(size - _OGG_MAX_PAGE_BYTES, 0))
    last_page_flags = int.from_bytes(file.read().rpartition(b"OggS\0")[2][:1])
    file.seek(0)
    if header.startswith(b"RIFF"):
        return size < int.from_bytes(header[4:], "little") < _WAV_PLACEHOLDER_SIZE
    return header.startswith(b"OggS") and not last_page_flags & _OGG_END_OF_STREAM_FLAG
