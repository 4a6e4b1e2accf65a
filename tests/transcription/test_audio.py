import io
import os
from concurrent.futures import ThreadPoolExecutor

import av
import numpy as np
import pytest
import soundfile
import torch

from fltop.transcription.audio import read_audio_blocks, resample_array


def make_tone(rate, seconds=5):
    return 0.4 * np.sin(2 * np.pi * 440 * np.arange(seconds * rate) / rate)


def read_samples(path, **options):
    return np.concatenate(list(read_audio_blocks(path, 16000, **options)))


def find_onset(samples):
    return (abs(samples) > 0.1).argmax() / 16000


def write_media(path, codec, segments, has_video=False, **options):
    """Write 48 kHz stereo with FFmpeg. `segments` maps start times in seconds to samples."""
    with av.open(path, "w", **options) as container:
        container.metadata["title"] = "A talk"
        video_stream = has_video and container.add_stream("mpeg4", 1, width=16, height=16)
        audio_stream = codec and container.add_stream(codec, 48000)
        for second in range(8 if has_video else 0):
            frame = av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8), "rgb24")
            frame.pts = second
            container.mux(video_stream.encode(frame))
        for start, signal in segments.items():
            frame = av.AudioFrame.from_ndarray(np.float32([signal, signal]), "fltp", "stereo")
            frame.sample_rate, frame.pts = 48000, 48000 * start
            container.mux(audio_stream.encode(frame))
        for stream in container.streams:
            container.mux(stream.encode(None))


@pytest.mark.parametrize(
    ("name", "codec"),
    [
        ("a.m4a", "aac"),
        ("a.mp4", "aac"),
        ("a.webm", "libopus"),
        ("a.mkv", "flac"),
        ("a.mov", "alac"),
    ],
)
def test_read_audio_blocks_decodes_audio_and_video_containers(tmp_path, caplog, name, codec):
    write_media(tmp_path / name, codec, {0: make_tone(48000)}, has_video=name in ("a.mp4", "a.mkv"))
    samples = read_samples((tmp_path / name).rename(tmp_path / "http: 100%d"))
    assert 80000 <= len(samples) < 80400 and not caplog.text
    assert abs(samples[:80000] - make_tone(16000))[800:-800].max() < 0.1


def test_read_audio_blocks_fills_timestamp_gaps_with_silence(tmp_path):
    write_media(
        tmp_path / "a.mkv", "pcm_s16le", {1: make_tone(48000, 1), 4: make_tone(48000, 1)}, True
    )
    loudness = read_samples(tmp_path / "a.mkv").reshape(-1, 16000).std(axis=1)
    assert (loudness > 0.1).tolist() == [False, True, False, False, True]


def test_read_audio_blocks_ignores_non_utf8_metadata(tmp_path):
    write_media(path := tmp_path / "a.wav", "pcm_s16le", {0: make_tone(48000)})
    path.write_bytes(path.read_bytes().replace(b"A talk", b"caf\xe9 !"))
    assert len(read_samples(path)) == 80000


def test_read_audio_blocks_handles_a_format_change_mid_stream(tmp_path):
    soundfile.write(tmp_path / "a.mp3", make_tone(16000), 16000)
    soundfile.write(tmp_path / "b.mp3", np.tile(make_tone(44100)[:, None], 2), 44100)
    with (tmp_path / "a.mp3").open("ab") as file:
        file.write((tmp_path / "b.mp3").read_bytes())
    assert len(read_samples(tmp_path / "a.mp3")) == pytest.approx(160_000, rel=0.02)


def test_read_audio_blocks_reads_a_pipe(tmp_path, caplog):
    soundfile.write(tmp_path / "a.wav", make_tone(16000), 16000)
    os.mkfifo(pipe := tmp_path / "pipe")
    with ThreadPoolExecutor() as pool:
        pool.submit(pipe.write_bytes, (tmp_path / "a.wav").read_bytes())
        assert len(read_samples(pipe)) == 80000 and not caplog.text


def test_read_audio_blocks_rejects_a_video_without_audio_and_a_playlist(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_media("mute.mp4", None, {}, has_video=True)
    with pytest.raises(ValueError, match="no audio stream"):
        read_samples("mute.mp4")
    soundfile.write("a.wav", make_tone(16000), 16000)
    (tmp_path / "list.wav").write_text("ffconcat version 1.0\nfile a.wav\n")
    with pytest.raises(ValueError, match="not audio"):
        read_samples("list.wav")


@pytest.mark.parametrize(
    "convert",
    [
        lambda signal: signal,
        lambda signal: signal.tolist(),
        lambda signal: (signal * 2**15).astype(np.int16),
        lambda signal: (signal * 2**31).astype(np.int32),
        lambda signal: (signal * 2**7 + 128.5).astype(np.uint8),
        lambda signal: np.stack([signal * 2, signal * 0], 1),
        lambda signal: np.tile(signal, (11, 1)),
        lambda signal: torch.tensor(signal[None], requires_grad=True),
    ],
)
def test_resample_array_accepts_common_dtypes_and_layouts(convert):
    samples = np.concatenate(list(resample_array(convert(make_tone(44100)), 44100, 16000)))
    assert abs(samples - make_tone(16000))[800:-800].max() < 0.01


@pytest.mark.parametrize(
    ("name", "rate", "channels"),
    [("a.wav", 8000, 1), ("a.FLAC", 44100, 2), ("a.ogg", 48000, 6), ("a.mp3", 22050, 2)],
)
def test_read_audio_blocks_converts_any_rate_and_channel_count(
    tmp_path, capfd, name, rate, channels
):
    soundfile.write(tmp_path / name, np.tile(make_tone(rate)[:, None], channels), rate)
    samples = read_samples(tmp_path / name)
    assert len(samples) == 80000 and capfd.readouterr().err == ""
    assert abs(samples - make_tone(16000))[800:-800].max() < 0.1


def test_read_audio_blocks_selects_a_channel(tmp_path):
    soundfile.write(
        tmp_path / "a.wav", np.stack([make_tone(16000), -make_tone(16000)], 1), 16000, "FLOAT"
    )
    assert read_samples(tmp_path / "a.wav", channel=2) == pytest.approx(-make_tone(16000), abs=1e-6)
    with pytest.raises(ValueError, match="channel must be from 1 to 2, not 3"):
        read_samples(tmp_path / "a.wav", channel=3)


@pytest.mark.parametrize("gains", [(1, -1), (1, -0.8), (0, 1, -1), (1, -1, -1, 1)])
def test_channels_of_opposite_polarity_do_not_cancel_after_an_in_phase_start(gains):
    signal = np.random.default_rng(0).normal(0, 0.1, (64000, 1))
    channels = np.concatenate([signal[:32000] * np.abs(gains), signal[32000:] * gains])
    error = np.concatenate(list(resample_array(channels, 16000, 16000)))
    error -= signal[:, 0] * np.abs(gains).mean()
    assert abs(error[:32000]).max() < 1e-6 and abs(error[48000:]).max() < 1e-6


def test_independent_channels_are_averaged():
    channels = np.random.default_rng(0).normal(0, 0.1, (32000, 3))
    actual = np.concatenate(list(resample_array(channels, 16000, 16000)))
    assert abs(actual - channels.mean(axis=1)).max() < 1e-6


@pytest.mark.parametrize(
    ("edit_timestamp", "expected_time"),
    [
        (lambda index, pts: None if index % 50 == 25 else pts, 19),
        (lambda index, pts: round(pts * 1.005), 19.095),
        (lambda index, pts: round(pts * 0.994), 18.886),
        (lambda index, pts: pts + index % 3 * 400, 19),
    ],
    ids=["lost packets", "slow audio clock", "fast audio clock", "jitter"],
)
def test_read_audio_blocks_keeps_the_clock_of_the_container(
    tmp_path, edit_timestamp, expected_time
):
    with av.open(tmp_path / "a.webm", "w") as container:
        stream = container.add_stream("libopus", 48000, layout="mono")
        stream.codec_context.options = {"compression_level": "0"}
        signal = np.float32([np.pad(make_tone(48000, 1), (19 * 48000, 0))])
        frame = av.AudioFrame.from_ndarray(signal, "flt", "mono")
        frame.sample_rate, frame.pts = 48000, 0
        for index, packet in enumerate(stream.encode(frame) + stream.encode(None)):
            if (pts := edit_timestamp(index, packet.pts)) is not None:
                packet.pts = packet.dts = pts
                container.mux(packet)
    assert find_onset(read_samples(tmp_path / "a.webm")) == pytest.approx(expected_time, abs=0.06)


def test_read_audio_blocks_continues_after_a_clock_reset(tmp_path):
    write_media(path := tmp_path / "a.ts", "mp2", {0: make_tone(48000)})
    path.write_bytes(path.read_bytes() * 2)
    assert len(read_samples(path)) == pytest.approx(160_000, rel=0.01)


@pytest.mark.parametrize(("name", "max_lost_seconds"), [("a.aac", 0.6), ("a.ts", 0.06)])
def test_read_audio_blocks_reads_past_an_overwritten_span(tmp_path, caplog, name, max_lost_seconds):
    rng = np.random.default_rng(0)
    write_media(tmp_path / name, "aac", {0: rng.normal(0, 0.1, 3 * 48000)})
    data, sample_count = (tmp_path / name).read_bytes(), len(read_samples(tmp_path / name))
    for offset in rng.integers(len(data) // 4, len(data) // 2, 20):
        caplog.clear()
        samples = read_samples(io.BytesIO(data[:offset] + rng.bytes(3000) + data[offset + 3000 :]))
        assert abs(len(samples) - sample_count) < 16000 * max_lost_seconds and caplog.text
        assert samples[-8000:].std() > 0.02


@pytest.mark.parametrize(
    ("name", "codec"), [("a.wav", "pcm_s16le"), ("a.mp3", "libmp3lame"), ("a.mkv", "flac")]
)
@pytest.mark.parametrize("start", [0.2, 2.5])
def test_read_audio_blocks_reads_a_segment(tmp_path, caplog, name, codec, start):
    write_media(tmp_path / name, codec, {0: np.pad(make_tone(48000, 2), (3 * 48000, 0))})
    samples = read_samples(tmp_path / name, start=start, duration=3.5 - start)
    assert len(samples) == round(16000 * (3.5 - start)) and not caplog.text
    assert start + find_onset(samples) == pytest.approx(3, abs=0.002)


def test_read_audio_blocks_reads_the_default_track_and_names_the_others(tmp_path, caplog):
    with av.open(path := tmp_path / "a.mkv", "w") as container:
        streams = [container.add_stream("flac", 16000, layout="mono") for _ in range(2)]
        streams[0].metadata["language"] = "fra"
        streams[1].disposition = av.stream.Disposition.default
        for stream, level in zip(streams, (8192, 16384), strict=True):
            frame = av.AudioFrame.from_ndarray(np.full((1, 16000), level, np.int16), "s16", "mono")
            frame.sample_rate, frame.pts = 16000, 0
            container.mux(stream.encode(frame) + stream.encode(None))
    assert read_samples(path, track=1).mean() == 0.25 and not caplog.text
    assert read_samples(path).mean() == 0.5
    assert "track 2; --track or track= selects another: 1 ('fra')" in caplog.text
    with pytest.raises(ValueError, match="track must be a whole number from 1 to 2, not 3"):
        read_samples(path, track=3)


@pytest.mark.parametrize("name", ["a.wav", "a.ogg", "a.mp3", "a.flac", "a.aiff"])
def test_read_audio_blocks_reads_a_truncated_file_with_a_warning(tmp_path, caplog, name):
    path = tmp_path / name
    soundfile.write(path, np.random.default_rng(0).normal(0, 0.1, 100_000), 16000)
    assert len(read_samples(path)) == 100_000 and not caplog.text
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    assert len(read_samples(path)) > 50_000 and f"{name}' seems truncated" in caplog.text


def test_read_audio_blocks_preserves_timing_after_a_corrupt_packet(tmp_path, caplog):
    soundfile.write(path := tmp_path / "a.flac", make_tone(16000, 20), 16000)
    with path.open("r+b") as file:
        file.seek(path.stat().st_size // 2)
        file.write(bytes(range(200)))
    assert abs(read_samples(path) - make_tone(16000, 20))[-100_000:].max() < 1e-3
    assert "a.flac' has a gap in its audio at 10.0 s" in caplog.text
    caplog.clear()
    assert len(read_samples(path, start=12, duration=1)) == 16000 and not caplog.text
    assert len(read_samples(path, start=9, duration=2)) == 32000 and "at 10.0 s" in caplog.text
