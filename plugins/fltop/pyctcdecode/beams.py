"""pyctcdecode's result types."""

from itertools import accumulate
from typing import NamedTuple

from fltop.decoder.results import Hypothesis, get_word_spans

Frames = tuple[int, int]  # A word's half-open frame range, (start, end).
WordFrames = tuple[str, Frames]
LMState = tuple[str, ...]  # The most recent words.


class OutputBeam(NamedTuple):
    """One transcript from `decode_beams`.

    Attributes:
        text: the transcript.
        last_lm_state: pass it as `lm_start_state` to continue this beam. None without an LM.
        text_frames: each word with its half-open frame range.
        logit_score: the log-probability of the text, summed over its alignments in the beam.
        lm_score: `logit_score` plus the weighted LM and hotword scores. Beams are sorted by it.

    Example:
        text, _, text_frames, logit_score, lm_score = decoder.decode_beams(logits)[0]
    """

    text: str
    last_lm_state: LMState | None
    text_frames: list[WordFrames]
    logit_score: float
    lm_score: float


class OutputBeamMPSafe(NamedTuple):
    """An `OutputBeam` without the LM's state, from `decode_beams_batch`.

    Example:
        text, text_frames, logit_score, lm_score = decoder.decode_beams_batch(None, batch)[0][0]
    """

    text: str
    text_frames: list[WordFrames]
    logit_score: float
    lm_score: float


def get_word_frames(hypothesis: Hypothesis) -> list[WordFrames]:
    """Return each space-separated word of `hypothesis` with its frame range.

    fltop treats each Chinese character as a word, so several of its words may have to be merged.
    """
    words, spans = hypothesis.text.split(" ") if hypothesis.text else [], get_word_spans(hypothesis)
    if len(words) == len(spans):
        frames = zip(spans["start"].tolist(), spans["end"].tolist(), strict=True)
        return list(zip(words, frames, strict=True))
    word_at_character = [word for word in hypothesis.words for _ in word.text]
    return [
        (word, (word_at_character[stop - len(word)].start, word_at_character[stop - 1].end))
        for word, stop in zip(words, accumulate(map(len, words)), strict=True)
    ]
