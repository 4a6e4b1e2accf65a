"""`partial_decode_beams` on a stream. The beams that the caller passes back carry its state."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from fltop.decoder.model import CtcEngine
from fltop.decoder.results import Hypothesis, get_word_spans
from fltop.decoder.stream import Stream, Update
from fltop.pruning.emissions import Array
from fltop.pyctcdecode.beams import Frames, LMState, OutputBeam, get_word_frames
from fltop.pyctcdecode.translation import SearchParameters, Translator, use_lm_context

NULL_FRAMES: Frames = -1, -1

# Generous, because in Chinese a stream's words are characters, and an LM's words have several.
_CONTEXT_WORDS_PER_LM_ORDER = 6


@dataclass(frozen=True)
class Beam:
    """A transcript so far: `text` holds its complete words, and `partial_word` the incomplete one.

    Example:
        print(beams[0].text, beams[0].partial_word)
    """

    text: str
    next_word: str
    partial_word: str
    last_char: str | None
    text_frames: list[Frames]
    partial_frames: Frames
    logit_score: float
    state: "StreamState | None" = field(default=None, kw_only=True, repr=False, compare=False)


@dataclass(frozen=True)
class LMBeam(Beam):
    """A `Beam` with the total score by which it is ranked.

    Example:
        best = max(beams, key=lambda beam: beam.lm_score)
    """

    lm_score: float


EMPTY_START_BEAM = Beam("", "", "", None, [], NULL_FRAMES, 0.0)


class WindowedStream(Stream):
    """A stream whose work per chunk does not grow with the transcript.

    `result` covers only a window of the last words. The text, frames and acoustic score before the
    window are accumulated here. The window starts with at least `context_size` final words, so the
    LM scores the words after them as it would in the whole transcript.
    """

    def __init__(self, engine: CtcEngine, prefix: Beam, context_size: int) -> None:
        super().__init__(engine)
        self.engine, self._context_size = engine, context_size
        self._text, self._text_frames = prefix.text and f"{prefix.text} ", prefix.text_frames.copy()
        self._logit_offset, self._lm_offset = prefix.logit_score, getattr(prefix, "lm_score", 0.0)
        self._omitted_word_count = 0
        self._first_word_start: int | None = None  # Text without spaces can span the window's edge.

    def feed(self, chunk: Array) -> Update:
        update = super().feed(chunk)
        # With `log_add`, hypotheses that differ in an early word never merge, so force a decision.
        if len(update.tail) >= 2 * self._context_size:
            search: Any = self._search
            search.prune_divergent_hypotheses(update.tail[-self._context_size].start)
        return update

    def get_best_beam(self, translator: Translator, first_frame: int) -> LMBeam:
        """Return the best beam so far. `first_frame` is added to the frames of its words."""
        best = self._advance_window(first_frame)
        last_char = translator.tokens[best.tokens[-1]] if best.tokens else None
        text, frames = self._text + best.text, self._list_word_frames(best, first_frame)
        partial_word, partial_frames = "", NULL_FRAMES
        if best.text and last_char != translator.separator:
            (text, _, partial_word), partial_frames = text.rpartition(" "), frames.pop()
        return LMBeam(
            text=text.rstrip(" "),
            next_word="",
            partial_word=partial_word,
            last_char=last_char,
            text_frames=self._text_frames + frames,
            partial_frames=partial_frames,
            logit_score=self._logit_offset + best.acoustic_score,
            lm_score=self._lm_offset + best.score,
        )

    def _advance_window(self, first_frame: int) -> Hypothesis:
        """Drop the window's oldest words if it has doubled, and return its best hypothesis."""
        old = self.result()
        excess = self._tracker.final_word_count - self._omitted_word_count - self._context_size
        if excess < self._context_size:
            return old
        spans, frames = get_word_spans(old), self._list_word_frames(old, first_frame)
        self._tracker.omitted_token_count += spans["stop_token"].item(excess - 1)
        new = self.result()
        omitted_text = old.text[: len(old.text) - len(new.text)]
        complete_word_count = omitted_text.count(" ")
        self._text += omitted_text
        self._text_frames += frames[:complete_word_count]
        self._first_word_start = frames[complete_word_count][0]
        self._omitted_word_count += len(spans) - len(get_word_spans(new))
        self._logit_offset += old.acoustic_score - new.acoustic_score
        return new

    def _list_word_frames(self, hypothesis: Hypothesis, offset: int) -> list[Frames]:
        frames = [(start + offset, end + offset) for _, (start, end) in get_word_frames(hypothesis)]
        if self._first_word_start is not None:
            frames[0] = self._first_word_start, frames[0][1]
        return frames


@dataclass(frozen=True)
class StreamState:
    """The final words (`prefix`), the frames after them, and the stream that decodes those."""

    translator: Translator
    parameters: SearchParameters
    prefix: Beam
    lm_state: LMState | None = None
    first_frame: int = 0
    frame_count: int = 0
    # The linked list `(earlier_chunks, last_chunk)`, which older states share. It is kept for the
    # final n-best search, and for a caller who resumes from older beams.
    chunks: tuple[Any, ...] = ()
    stream: WindowedStream | None = None

    def advance(self, chunk: np.ndarray) -> LMBeam:
        """Return the best beam after the (T, V) log-probabilities `chunk`."""
        translator, stream = self.translator, self.stream
        engine = translator.get_engine(self.parameters, self.lm_state, log_add=True)
        with use_lm_context(self.lm_state, engine.model):
            if stream is None or stream.engine is not engine or stream.frames != self.frame_count:
                order = translator.lm.order if translator.lm else 1
                stream = WindowedStream(engine, self.prefix, _CONTEXT_WORDS_PER_LM_ORDER * order)
                for earlier_chunk in self._list_chunks():
                    stream.feed(earlier_chunk)
            stream.feed(chunk)
            beam = stream.get_best_beam(translator, self.first_frame)
        state = replace(self, frame_count=stream.frames, chunks=(self.chunks, chunk), stream=stream)
        return replace(beam, state=state)

    def finalize(self, chunk: np.ndarray, prune_history: bool) -> list[LMBeam]:
        """Return all beams, ending the last word with `chunk`."""
        emissions = np.concatenate([*self._list_chunks(), chunk])
        beams = []
        for suffix in self.translator.decode_beams(
            emissions, self.parameters, prune_history, self.lm_state
        ):
            beam = self._prepend_prefix(suffix)
            state = StreamState(self.translator, self.parameters, beam, suffix.last_lm_state)
            beams.append(replace(beam, state=state))
        return beams

    def finalize_complete_words(self, beam: Beam) -> "StreamState":
        """Make the complete words of `beam` final, so that only its partial word can change."""
        if beam.text == self.prefix.text:
            return self
        emissions = np.concatenate(self._list_chunks())
        split_frame = (
            beam.partial_frames[0] - self.first_frame if beam.partial_word else len(emissions)
        )
        state = replace(self, chunks=()).finalize(emissions[:split_frame], False)[0].state
        assert state is not None
        remainder = emissions[split_frame:]
        return replace(state, frame_count=len(remainder), chunks=((), remainder))

    def _list_chunks(self) -> list[np.ndarray]:
        chunks, node = [], self.chunks
        while node:
            node, chunk = node
            chunks.append(chunk)
        return chunks[::-1]

    def _prepend_prefix(self, suffix: OutputBeam) -> LMBeam:
        offset = self.first_frame
        frames = [(start + offset, end + offset) for _, (start, end) in suffix.text_frames]
        return LMBeam(
            text=f"{self.prefix.text} {suffix.text}".strip(" "),
            next_word="",
            partial_word="",
            last_char=None,
            text_frames=self.prefix.text_frames + frames,
            partial_frames=NULL_FRAMES,
            logit_score=self.prefix.logit_score + suffix.logit_score,
            lm_score=getattr(self.prefix, "lm_score", 0.0) + suffix.lm_score,
        )


def resume_stream(
    translator: Translator,
    beams: list[Beam],
    processed_frames: int,
    parameters: SearchParameters,
) -> StreamState:
    """Return the state of `beams[0]`, updated with the arguments for the next chunk."""
    if not beams or (beams[0].state is None and beams[0] != EMPTY_START_BEAM):
        raise ValueError("beams must come from get_starting_state or partial_decode_beams")
    state = beams[0].state or StreamState(translator, parameters, beams[0])
    if state.parameters != parameters:
        state = replace(state.finalize_complete_words(beams[0]), parameters=parameters)
    return replace(state, translator=translator, first_frame=processed_frames - state.frame_count)
