"""The transcription pipeline: audio, windowed emissions, a decoder stream, and timed words."""

from typing import Unpack

import numpy as np

from fltop.decoder.decoder import Decoder
from fltop.decoder.results import Hypothesis
from fltop.files.text import FilePath
from fltop.lm import LmSource
from fltop.options import DecoderOptions, HotwordSource, read_settings
from fltop.transcription import (
    DEFAULT_ENDPOINT_SECONDS,
    DEFAULT_LATENCY_SECONDS,
    DEFAULT_MAX_TURN_SECONDS,
    DEFAULT_MODEL,
    DEFAULT_WINDOW_SECONDS,
)
from fltop.transcription.emitter import (
    Audio,
    Emitter,
    PretrainedModel,
    ProgressCallback,
    get_audio_path,
)
from fltop.transcription.live import AudioStream
from fltop.transcription.transcript import Seconds, Transcript, build_transcript
from fltop.vocabulary.lexicon_formats import LexiconSource


class Transcriber:
    """Transcribes recordings to timed words, with a Hugging Face CTC model.

    Args:
        model: the model's name on the hub, or its directory.
        lm, lexicon, settings, **options: as for `Decoder.from_pretrained`.
        window: the duration of each model input, in seconds.
        channel: the 1-based channel to read. The default is the mean of all channels.
        track: the 1-based audio track of a file that has several. The default is the file's own.
        device: such as "cpu" or "cuda:1". The default is CUDA if it is available.

    Example:
        print(Transcriber(lm="lm.arpa").transcribe("talk.wav").text)
    """

    def __init__(
        self,
        model: FilePath = DEFAULT_MODEL,
        lm: LmSource | bool | None = True,
        lexicon: LexiconSource | None = None,
        *,
        window: Seconds = DEFAULT_WINDOW_SECONDS,
        channel: int | None = None,
        track: int | None = None,
        device: str | None = None,
        settings: FilePath | None = None,
        **options: Unpack[DecoderOptions],
    ) -> None:
        options = options if settings is None else read_settings(settings) | options
        self.model = PretrainedModel(model, device, language=options.get("language"))
        options = {"blank": self.model.blank, **options}
        self.decoder = Decoder.from_pretrained(model, lm, lexicon, **options)
        self.emitter = Emitter(self.model, window, channel, track)

    def transcribe(
        self,
        audio: Audio,
        sample_rate: int | None = None,
        *,
        progress: ProgressCallback = lambda _: None,
    ) -> Transcript:
        """Transcribe one recording.

        Args:
            audio: an audio or video file, or an array or tensor of samples. Samples are floats,
                int16, int32 or uint8. If they have two axes, the shorter is the channels.
            sample_rate: the sample rate of an array, in Hz. It must be None for a file.
            progress: called with the duration, in seconds, of each block of audio that is read.

        Example:
            text = transcriber.transcribe(samples, sample_rate=44100).text
        """
        stream = self.decoder.stream()
        duration = self.emitter.stream_emissions(audio, sample_rate, stream.feed, progress)
        return self._build_transcript(stream.finish()[0], duration, audio)

    def align_text(
        self,
        audio: Audio,
        text: str,
        sample_rate: int | None = None,
        *,
        progress: ProgressCallback = lambda _: None,
    ) -> Transcript:
        """Find the times of the words and lines of a known transcript, like `Decoder.align_text`.

        Args:
            audio, sample_rate, progress: as for `transcribe`.
            text: the transcript. Each line that is not empty becomes one of `Transcript.lines`.

        Example:
            lines = transcriber.align_text("chapter.mp3", Path("chapter.txt").read_text()).lines
        """
        chunks: list[np.ndarray] = []
        duration = self.emitter.stream_emissions(audio, sample_rate, chunks.append, progress)
        hypothesis = self.decoder.align_text(np.concatenate(chunks), text)
        return self._build_transcript(hypothesis, duration, audio)

    def open_stream(
        self,
        sample_rate: int = 16000,
        *,
        latency: Seconds = DEFAULT_LATENCY_SECONDS,
        endpoint: Seconds | None = DEFAULT_ENDPOINT_SECONDS,
        max_turn: Seconds | None = DEFAULT_MAX_TURN_SECONDS,
        hotwords: HotwordSource | None = None,
    ) -> AudioStream:
        """Open a stream for live audio. Any number may be open at once.

        Args:
            sample_rate: the sample rate of the chunks, in Hz.
            latency: each sample is decoded after at most this many seconds of further audio. A
                lower value costs more, and gives the model less right context.
            endpoint: a pause of this many seconds ends a turn, and makes its words final.
            max_turn: the maximum duration of a turn, in seconds. None disables either rule.
            hotwords: replace the decoder's hotwords for this stream.

        Example:
            stream = transcriber.open_stream(sample_rate=48000)
            final, tail = stream.feed(samples)
        """
        return AudioStream(
            self.emitter, self.decoder, sample_rate, latency, endpoint, max_turn, hotwords
        )

    def _build_transcript(
        self, hypothesis: Hypothesis, duration: Seconds, audio: Audio
    ) -> Transcript:
        frame_seconds, path = self.emitter.frame_seconds, get_audio_path(audio)
        return build_transcript(hypothesis, frame_seconds, duration, path, self.emitter.channel)
