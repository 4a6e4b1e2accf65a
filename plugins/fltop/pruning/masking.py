"""`fltop.mask`: the pruning rule as a dense mask, for other decoders."""

import operator

import numpy as np

from fltop.options import RELATIVE_THRESHOLD, TOP_N, PruningRule
from fltop.pruning import make_batch, prune_batch
from fltop.pruning.emissions import Array, is_tensor
from fltop.pruning.sparse_frames import SCORE_FLOOR
from fltop.runtime.validation import check_number


def mask(
    emissions: Array,
    top_n: int | None = TOP_N,
    relative_threshold: float = RELATIVE_THRESHOLD,
    *,
    blank: int = 0,
    lengths: Array | None = None,
    floor: float = SCORE_FLOOR,
) -> Array:
    """Return a copy of (T, V) or (B, T, V) emissions with every pruned score set to `floor`.

    The survivors and blank keep their scores; the type, dtype and device stay. The floor is finite
    because -inf turns into NaN in other decoders' log-sums. Frames past `lengths` are all floor.

    Args:
        emissions: log-probabilities or logits, as a NumPy array or a torch tensor.
        top_n, relative_threshold: FLToP's N and R.
        blank: the column of blank.
        lengths: the number of frames in each utterance, if there is padding.
        floor: the score of a pruned token.

    Example:
        >>> mask(np.array([[-9.0, -0.1, -3.0, -8.0]]), top_n=4, relative_threshold=0.007).tolist()
        [[-9.0, -0.1, -3.0, -10000.0]]
    """
    check_number("floor", floor, -65504, 0)  # The range of float16.
    emissions = emissions if is_tensor(emissions) else np.asarray(emissions)
    is_single = emissions.ndim == 2
    emissions = emissions[None] if is_single else emissions
    batch = make_batch(emissions, lengths)
    blank = operator.index(blank)
    blank += batch.vocab_size if -batch.vocab_size <= blank < 0 else 0
    sparse = prune_batch(batch, PruningRule(top_n, relative_threshold, strict_pruning=True), blank)

    utterances, times = np.nonzero(np.arange(emissions.shape[1]) < sparse.lengths[:, None])
    frames = sparse.frames[sparse.spans[utterances, 0] + times]
    counts = frames["count"].astype(np.int64)
    # For each survivor, the index of its frame and then its own. Finite blanks follow.
    positions = np.arange(len(frames)).repeat(counts)
    indices = (frames["first"] - counts.cumsum() + counts)[positions] + np.arange(len(positions))
    finite_blanks = np.isfinite(frames["blank"]).nonzero()[0]
    positions = np.concatenate([positions, finite_blanks])
    tokens = np.concatenate(
        [sparse.survivors["token"][indices], np.full(len(finite_blanks), blank)]
    )

    if is_tensor(emissions):
        masked = emissions.new_full(emissions.shape, floor)
    else:
        masked = np.full(emissions.shape, floor, emissions.dtype)
    kept = utterances[positions], times[positions], tokens
    masked[kept] = emissions[kept]
    return masked[0] if is_single else masked
