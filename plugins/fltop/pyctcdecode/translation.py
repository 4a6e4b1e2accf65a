"""Translation of pyctcdecode's logits, LMs and arguments to fltop's, and of hypotheses to beams."""

import math
from collections.abc import Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from fltop.decoder.model import CompatibilityOptions, CtcEngine, SearchModel, build_engine
from fltop.decoder.results import Hypothesis
from fltop.lm.pretrained import LN_10
from fltop.options import MAX_BEAM_SIZE, MAX_HOTWORDS, OPTIONS
from fltop.pruning import are_probabilities
from fltop.pruning.emissions import Array, is_tensor, validate_emissions
from fltop.pruning.sparse_frames import PADDING_SCORE
from fltop.pyctcdecode.alphabet import Alphabet, logger
from fltop.pyctcdecode.beams import LMState, OutputBeam, get_word_frames
from fltop.pyctcdecode.constants import DEFAULT_ALPHA, MIN_TOKEN_CLIP_P
from fltop.pyctcdecode.language_model import (
    AbstractLanguageModel,
    HotwordScorer,
    LanguageModel,
    truncate_history,
)
from fltop.runtime.validation import check_count, check_number
from fltop.vocabulary.normalization import is_special_token

PLUGIN = "fltop.pyctcdecode"
_MIN_LM_WEIGHT = 0.01

_context_word_ids: ContextVar[Sequence[int]] = ContextVar("context_word_ids", default=())


class SearchParameters(NamedTuple):
    """The arguments of a call to the decoder that select an engine."""

    beam_width: int
    beam_prune_logp: float
    token_min_logp: float
    hotwords: HotwordScorer


class _CallbackState(NamedTuple):
    """The LM states around the last word, which pyctcdecode rescores with the sentence end."""

    before: Any
    word: str | None
    after: Any


class CallbackLM:
    """A `StatefulLM` whose scores are those of `lm` divided by `weight`.

    The search multiplies them by `weight` again, and scales its unknown-word penalty by it.
    """

    def __init__(self, lm: AbstractLanguageModel) -> None:
        if not lm.unigrams:
            raise ValueError(f"{type(lm).__name__} must list its vocabulary as `unigrams`")
        self._lm, self.words = lm, [*lm.unigrams, "<unk>"]
        self.weight = max(getattr(lm, "alpha", DEFAULT_ALPHA) * LN_10, _MIN_LM_WEIGHT)
        self._unigram_scores = lm.score_unigrams(self.words) / self.weight

    def start(self, start_with_nothing: bool) -> _CallbackState | None:
        if start_with_nothing:
            return None
        state: Any = _CallbackState(None, None, self._lm.get_start_state())
        for index in _context_word_ids.get():
            state = self.score(state, index)[0]
        return state

    def score(
        self, state: _CallbackState | None, index: int
    ) -> tuple[_CallbackState | None, float]:
        if state is None:
            return None, self._unigram_scores[index]
        score, next_state = self._lm.score(state.after, self.words[index])
        return _CallbackState(state.after, self.words[index], next_state), score / self.weight

    def finish(self, state: _CallbackState) -> tuple[_CallbackState, float]:
        if state.word is None:
            return state, 0.0
        with_end = self._lm.score(state.before, state.word, True)[0]
        without_end = self._lm.score(state.before, state.word, False)[0]
        return state, (with_end - without_end) / self.weight


def use_lm_context(words: Sequence[str] | None, model: SearchModel) -> AbstractContextManager[None]:
    """Within the block, `CallbackLM.start` returns the state after `words` in this thread."""
    return _set_lm_context(words, model) if words and model.open_vocabulary else nullcontext()


@contextmanager
def _set_lm_context(words: Sequence[str], model: SearchModel) -> Iterator[None]:
    assert model.open_vocabulary is not None
    lm_words = model.open_vocabulary.split_words(
        " ".join(word for word in words if not is_special_token(word))
    )
    reset_token = _context_word_ids.set(
        [int(model.scores.lm_words[model.find_word(word)[0]]) for word in lm_words]
    )
    try:
        yield
    finally:
        _context_word_ids.reset(reset_token)


class Translator:
    """Converts logits and results for `alphabet`, and caches the engines for `lm`.

    The weights of `lm` may change between any two calls.
    """

    def __init__(self, alphabet: Alphabet, lm: AbstractLanguageModel | None) -> None:
        self.tokens, self._is_bpe, self.lm = alphabet.labels, alphabet.is_bpe, lm
        self._allows_extra_blank = alphabet.allows_extra_blank
        self.separator = " " if " " in self.tokens else None
        # Normalization can give several columns the same label: "" and "<pad>" are both blank.
        first_columns: dict[str, int] = {}
        self._duplicate_columns: list[tuple[int, int]] = []
        for column, label in enumerate(alphabet.labels):
            if first_columns.setdefault(label, column) != column:
                self._duplicate_columns.append((first_columns[label], column))
                self.tokens[column] = f"<unused{column}>"
        # Three cache levels: each is cheaper than the previous one, and changes more often.
        self._get_base_engine = lru_cache(2)(self._build_base_engine)
        self._get_engine_with_options = lru_cache(4)(_apply_options)
        self._get_engine_with_hotwords = lru_cache(4)(_apply_hotwords)
        self._get_base_engine(lm and lm.weights, False)

    def to_emissions(self, logits: Array) -> np.ndarray:
        """Return (T, V) `logits` in the log domain. Normalizing would not change the best text."""
        if not (isinstance(logits, np.ndarray) and logits.dtype.kind == "f"):
            logits = logits.detach().float().cpu() if is_tensor(logits) else logits
            logits = np.asarray(logits, np.float32)
        duplicate_columns, column_count = self._duplicate_columns, len(self.tokens)
        if self._allows_extra_blank and logits.shape[1:] == (column_count + 1,):
            duplicate_columns = [*duplicate_columns, (self.tokens.index(""), column_count)]
            column_count += 1
        logits = validate_emissions(logits, ("T", "V"), column_count)
        if len(logits) and _may_be_probabilities(logits[0]) and are_probabilities(logits):
            is_valid = logits.any(axis=1, keepdims=True)
            logits = np.where(
                is_valid, np.log(np.maximum(logits, np.float32(MIN_TOKEN_CLIP_P))), PADDING_SCORE
            )
        if duplicate_columns:
            logits, is_valid = logits.copy(), (logits != PADDING_SCORE).any(axis=1)
            for first, column in duplicate_columns:
                logits[is_valid, first] = np.logaddexp(*logits[is_valid][:, [first, column]].T)
                logits[is_valid, column] = -np.inf
            return np.ascontiguousarray(logits[:, : len(self.tokens)])
        return logits

    def to_log_probabilities(self, logits: Array) -> np.ndarray:
        """Return the log-softmax of (T, V) `logits`. Non-finite frames are left to validation."""
        emissions = self.to_emissions(logits).astype(np.float32, copy=False)
        maximum = emissions.max(axis=1, keepdims=True)
        with np.errstate(invalid="ignore"):
            log_sum = maximum + np.log(np.exp(emissions - maximum).sum(axis=1, keepdims=True))
        return emissions - np.where(np.isfinite(maximum) & (maximum != PADDING_SCORE), log_sum, 0)

    def get_engine(
        self,
        parameters: SearchParameters,
        state: LMState | None = None,
        log_add: bool = False,
        nbest: int = 1,
    ) -> CtcEngine:
        """Return the engine for `parameters`. With a `state`, use it within `use_lm_context`.

        Without an LM, alignments are always summed. With one, `log_add` doubles the time and does
        not improve the best text, so only callers that report scores set it.
        """
        *limits, hotwords = parameters
        engine = self._get_engine_with_options(
            self._get_base_engine(self.lm and self.lm.weights, bool(state and self.lm)),
            *limits,
            strict_pruning=not hotwords.words,  # Only hotwords may restore pruned tokens.
            log_add=log_add or not self.lm,
            nbest=nbest,
        )
        return self._get_engine_with_hotwords(engine, hotwords) if hotwords.words else engine

    def get_nbest_engine(self, parameters: SearchParameters, state: LMState | None) -> CtcEngine:
        check_count("beam_width", parameters.beam_width)
        nbest = min(parameters.beam_width, int(OPTIONS["nbest"].max_value))
        return self.get_engine(parameters, state, log_add=True, nbest=nbest)

    def decode_beams(
        self,
        log_probabilities: np.ndarray,
        parameters: SearchParameters,
        prune_history: bool,
        state: LMState | None,
    ) -> list[OutputBeam]:
        engine = self.get_nbest_engine(parameters, state)
        with use_lm_context(state, engine.model):
            hypotheses = engine.decode_utterance(log_probabilities, engine.results.build_hypotheses)
            return self.to_beams(hypotheses, parameters, prune_history, state)

    def to_beams(
        self,
        hypotheses: Sequence[Hypothesis],
        parameters: SearchParameters,
        prune_history: bool,
        state: LMState | None,
    ) -> list[OutputBeam]:
        beams, seen_histories = [], set()
        for hypothesis in hypotheses:
            if hypothesis.score < hypotheses[0].score + parameters.beam_prune_logp:
                break
            last_words = hypothesis.text.rsplit(None, self.lm.order if self.lm else 1)
            history = truncate_history([*(state or ()), *last_words], self.lm)
            if not (prune_history and history in seen_histories):
                seen_histories.add(history)
                beams.append(
                    OutputBeam(
                        hypothesis.text,
                        history if self.lm else None,
                        get_word_frames(hypothesis),
                        hypothesis.acoustic_score,
                        hypothesis.score,
                    )
                )
        return beams

    def _build_base_engine(self, _weights: Hashable, has_state: bool) -> CtcEngine:
        """`_weights` is only a cache key."""
        lm: Any = self.lm
        lm_source: Any = None
        options: dict[str, Any] = {
            "blank": "",
            "separator": self.separator,
            "token_scheme": None if self._is_bpe else "letters" if self.separator else "unspaced",
        }
        if isinstance(lm, LanguageModel):
            lm_source = lm.ngrams
            options |= lm.weights.to_options() | {
                "lm_vocabulary": lm.unigrams,
                # Without word boundaries, as in Chinese, a character LM is accepted too.
                "lm_unit": "word" if self._is_bpe or self.separator else None,
            }
        # The search reads n-grams directly only for whole sentences and the stock `score`.
        if lm is not None and (
            has_state or type(lm).score is not LanguageModel.score or not lm.score_boundary
        ):
            lm_source = CallbackLM(lm)
            options |= {
                "lm_unit": "word",
                "lm_vocabulary": lm_source.words,
                "lm_weight": lm_source.weight,
                "word_score": 0,
                "unk_score": 0,
            }
        return build_engine(self.tokens, lm_source, None, options, CompatibilityOptions())


def _may_be_probabilities(frame: np.ndarray) -> bool:
    """Test two elements of `frame`: this rules out most input faster than any NumPy reduction."""
    return 0 <= frame.item(0) <= 1 and 0 <= frame.item(-1) <= 1


def _apply_options(
    engine: CtcEngine,
    beam_width: int,
    beam_prune_logp: float,
    token_min_logp: float,
    **options: Any,
) -> CtcEngine:
    check_count("beam_width", beam_width)
    check_number("beam_prune_logp", beam_prune_logp, -math.inf, 0)
    check_number("token_min_logp", token_min_logp, -math.inf, math.inf)
    return engine.with_options(
        {
            "beam_size": min(beam_width, MAX_BEAM_SIZE),
            "beam_threshold": -beam_prune_logp,
            # Relative to the best token rather than absolute, so it keeps what pyctcdecode keeps.
            "relative_threshold": math.exp(min(token_min_logp, 0)),
            "top_n": None,
            **options,
        }
    )


def _apply_hotwords(engine: CtcEngine, hotwords: HotwordScorer) -> CtcEngine:
    check_number("hotword_weight", hotwords.weight, -math.inf, math.inf)
    # A larger weight could not change a decision, since the limit exceeds any acoustic score gap.
    limit = OPTIONS["hotword_weight"].max_value
    weights = dict.fromkeys(hotwords.words, min(max(hotwords.weight, -limit), limit))
    check_count("the number of hotwords", len(weights), MAX_HOTWORDS)
    try:
        return engine.with_hotwords(weights)
    except ValueError as error:  # No hotword can match, which pyctcdecode accepts.
        logger.warning("%s; decoding without hotwords", error)
        return engine.with_options({"strict_pruning": True})
