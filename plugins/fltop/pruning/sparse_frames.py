"""The sparse form of emissions: what both pruners write and every search reads."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

FRAME = np.dtype(
    [
        ("first", np.uint32),  # The frame's survivors are survivors[first : first + count].
        ("count", np.uint32),
        ("blank", np.float32),  # Blank's score. It is never pruned, and never listed as a survivor.
        ("best", np.float32),  # The highest score of any token, blank included.
    ],
    align=True,
)
SURVIVOR = np.dtype([("token", np.uint32), ("score", np.float32)], align=True)
MAX_SURVIVORS = 2**31 - 1

# Stands in for a score of -inf where a path has to stay possible.
SCORE_FLOOR = -1e4
# transformers fills every column with this past the end of an utterance. It is a certain blank.
PADDING_SCORE = -100.0


class OwningRows(np.ndarray):
    """Rows of addresses. `owners` keeps their memory alive while a search may restore tokens."""

    def __array_finalize__(self, source: Any) -> None:
        self.owners: Any = getattr(source, "owners", None)


class PrunedTokens(NamedTuple):
    """Where `restoration.py` finds the tokens that the rule has pruned."""

    rows: np.ndarray  # As `CpuBatch.rows`. For GPU emissions, `restoration.py` adds columns.
    max_count: int  # The maximum number of tokens in a restored frame. 0 disables restoring.
    vocab_size: int
    blank: int
    # The index of `rows[0]` in the whole batch. Threads search slices of one batch at the same
    # time, so this selects the scratch memory of each.
    first_utterance: int = 0


NO_PRUNED_TOKENS = PrunedTokens(np.empty((0, 4), np.int64), 0, 0, 0)


class SparseFrames(NamedTuple):
    """Utterance `u` is `frames[spans[u, 0] : spans[u, 1]]`. Survivors are listed best first."""

    frames: np.ndarray
    survivors: np.ndarray
    spans: np.ndarray
    pruned: PrunedTokens = NO_PRUNED_TOKENS

    def slice_utterances(self, start: int, stop: int) -> "SparseFrames":
        rows, first_utterance = self.pruned.rows[start:stop], self.pruned.first_utterance + start
        pruned = self.pruned._replace(rows=rows, first_utterance=first_utterance)
        return SparseFrames(self.frames, self.survivors, self.spans[start:stop], pruned)

    @property
    def lengths(self) -> np.ndarray:
        return self.spans[:, 1] - self.spans[:, 0]


NO_FRAMES = SparseFrames(np.empty(0, FRAME), np.empty(0, SURVIVOR), np.zeros((1, 2), np.int64))


def make_frame_error(best: float, utterance: int, frame: int) -> ValueError:
    """Return the error for a frame whose `best` score is not finite."""
    cause = "NaN" if math.isnan(best) else "+inf" if best > 0 else "-inf for every token"
    return ValueError(f"the emissions hold {cause} in frame {frame} of utterance {utterance}")


@contextmanager
def prefix_errors_with_utterance(name: object) -> Iterator[None]:
    """Prefix `name` to a ValueError from decoding a single utterance."""
    try:
        yield
    except ValueError as error:
        raise ValueError(
            f"utterance {name}: {str(error).removesuffix(' of utterance 0')}"
        ) from None


def check_survivor_count(count: int) -> None:
    if count > MAX_SURVIVORS:
        raise ValueError(
            f"{count:,} tokens could survive pruning, but the limit is {MAX_SURVIVORS:,}; "
            "lower top_n or decode fewer frames at a time"
        )
