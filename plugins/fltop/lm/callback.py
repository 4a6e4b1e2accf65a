"""Language models that are implemented in Python, and called back from the compiled search."""

import ctypes
from collections.abc import Hashable, Sequence
from typing import Any, Protocol, runtime_checkable

import numpy as np

from fltop.runtime.threads import create_fork_safe_lock

END_OF_SENTENCE = 2**31 - 1  # The word id that makes the callback call `StatefulLM.finish`.
REPLY = np.dtype([("score", np.float64), ("state", np.int64)], align=True)  # The callback's output.

_MAX_CACHED_REPLIES = 1_000_000


@runtime_checkable
class StatefulLM(Protocol):
    """The interface of torchaudio's `CTCDecoderLM`. Hypotheses with equal states are merged."""

    def start(self, start_with_nothing: bool) -> Hashable: ...
    def score(self, state: Any, index: int) -> tuple[Hashable, float]: ...
    def finish(self, state: Any) -> tuple[Hashable, float]: ...


class CallbackModel:
    """Gives a user's `lm` the interface of `NgramModel`.

    Word ids index `vocabulary` or, if that is None, the `words` passed to `get_word_ids`.
    """

    def __init__(self, lm: StatefulLM, vocabulary: Sequence[str] | None) -> None:
        self.lm, self._vocabulary = lm, vocabulary

    def get_word_ids(self, words: Sequence[str]) -> np.ndarray:
        """Return the id of each of `words`, the last of which is the unknown word.

        An out-of-vocabulary word gets the id of the unknown word, or -1 if that has none.
        """
        if self._vocabulary is None:
            return np.arange(len(words))
        ids = {word: index for index, word in enumerate(self._vocabulary)}
        return np.array([ids.get(word, ids.get(words[-1], -1)) for word in words])

    def list_words(self) -> None:
        return None

    def score_unigrams(self, word_ids: np.ndarray) -> np.ndarray:
        unique_ids, inverse = np.unique(word_ids, return_inverse=True)
        state = self.lm.start(True)
        scores = [float(self.lm.score(state, word_id)[1]) for word_id in unique_ids.tolist()]
        return np.array(scores)[inverse]

    def score_sentence(self, word_ids: np.ndarray) -> np.ndarray:
        """Return the conditional score of each of `word_ids`, and then of the end of sentence."""
        with CallbackSession.lock:
            state, scores = self.lm.start(False), []
            for word_id in word_ids.tolist():
                state, score = self.lm.score(state, word_id)
                scores.append(float(score))
            return np.array([*scores, float(self.lm.finish(state)[1])])


class CallbackSession:
    """The C callback into `lm` for one utterance. It numbers the LM states, and caches the scores.

    The search calls `address` with a state id and a word id, and then reads `reply`, an array of
    one `REPLY`. An exception of `lm` is appended to `errors`, and leaves `reply` unchanged.
    """

    # User-defined LMs are seldom thread-safe, and they hold the GIL in any case.
    lock = create_fork_safe_lock()

    def __init__(self, lm: StatefulLM, reply: np.ndarray) -> None:
        # The closures do not refer to `self`, which avoids a reference cycle.
        states = [lm.start(False)]
        state_ids = {states[0]: 0}
        replies: dict[tuple[int, int], tuple[float, int]] = {}
        errors: list[BaseException] = []

        def write_reply(state_id: int, word: int) -> None:
            try:
                if (state_id, word) not in replies:
                    if errors:
                        return
                    if len(replies) == _MAX_CACHED_REPLIES:
                        replies.clear()
                    state, score = (
                        lm.finish(states[state_id])
                        if word == END_OF_SENTENCE
                        else lm.score(states[state_id], word)
                    )
                    if state_ids.setdefault(state, len(states)) == len(states):
                        states.append(state)
                    replies[state_id, word] = float(score), state_ids[state]
                reply[0] = replies[state_id, word]
            except BaseException as error:  # It cannot propagate through compiled code.
                errors.append(error)

        self.errors = errors
        self._callback = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)(write_reply)
        self.address = ctypes.cast(self._callback, ctypes.c_void_p).value
