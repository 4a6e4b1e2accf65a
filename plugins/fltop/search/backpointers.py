"""The tree of back-pointers that hypotheses leave behind, and the paths traced back from it.

Entry 0 is the root. An entry's index is higher than those of its parent and its alternative, so a
descending loop visits the entries in reverse topological order.
"""

from typing import Any, NamedTuple

import numpy as np

from fltop.runtime.jit import inline, kernel, to_int64

NO_ID = -1  # No token, no word, or no parent.
BEFORE_START = -1  # The frame of the root.
MERGE = -2  # The `token` of an entry that records a merge of two hypotheses.


def create_union_dtype(**fields: tuple[type, int]) -> np.dtype:
    """Each field is `(type, byte offset)`. Fields with the same offset share their memory."""
    formats, offsets = zip(*fields.values(), strict=True)
    return np.dtype({"names": list(fields), "formats": formats, "offsets": offsets}, align=True)


BACKPOINTER = create_union_dtype(
    parent=(np.int32, 0),
    token=(np.int32, 4),
    frame=(np.int32, 8),  # The number of frames consumed before the token.
    word=(np.int32, 12),  # The word that ends with the token, or NO_ID.
    # In a MERGE, `parent` won against `alternative`, whose score was lower by `extra_cost`.
    alternative=(np.int32, 8),
    extra_cost=(np.float32, 12),
    # The graph search records an arc and its emission score, not a token and a word.
    arc=(np.int32, 4),
    acoustic_score=(np.float32, 12),
)

PATH_HEADER = np.dtype(
    [("score", np.float64), ("first_token", np.int64), ("first_word", np.int64)], align=True
)


class Paths(NamedTuple):
    """Finished paths, concatenated.

    Traceback runs from last to first, so the arrays fill from their ends: path `p` has the tokens
    from `headers[p + 1].first_token` up to `headers[p].first_token`, and likewise the words.
    """

    headers: np.ndarray
    tokens: np.ndarray
    frames: np.ndarray  # The start frame of each token.
    words: np.ndarray
    word_end_indices: np.ndarray  # The index in `tokens` of each word's last token.


def allocate_paths(count: int, length: int) -> Paths:
    """Allocate `count` paths with a total of up to `length` tokens and `length` words."""
    headers = np.empty(count + 1, PATH_HEADER)
    headers[0] = (0.0, length, length)
    frames, words = np.empty(length, np.int32), np.empty(length, np.int32)
    return Paths(headers, np.empty(length, np.int64), frames, words, np.empty(length, np.int64))


@inline
def begin_path(paths: Paths, index: int, score: float) -> Any:
    """Start path `index` as an empty path, and return its header."""
    previous, header = paths.headers[index], paths.headers[index + 1]
    header.score = score
    header.first_token, header.first_word = previous.first_token, previous.first_word
    return header


@inline
def prepend_backpointer(paths: Paths, header: Any, entry: Any) -> None:
    if entry.token >= 0:
        header.first_token -= 1
        paths.tokens[header.first_token] = entry.token
        paths.frames[header.first_token] = entry.frame
    if entry.token != MERGE and entry.word != NO_ID:
        header.first_word -= 1
        paths.words[header.first_word] = entry.word
        # A final word without a separator ends with the token that is prepended next.
        paths.word_end_indices[header.first_word] = header.first_token - (entry.token < 0)


@inline
def find_common_ancestor_frame(
    backpointers: np.ndarray, hypotheses: np.ndarray, hypothesis_count: int, truncate_history: bool
) -> int:
    """Return the frame of the last token that the best paths of all hypotheses share.

    `truncate_history` links the token before that one to the root, so that earlier entries become
    garbage.
    """
    ancestor = np.int64(hypotheses[0].backpointer)
    for index in range(1, hypothesis_count):
        other = np.int64(hypotheses[index].backpointer)
        while other != ancestor:
            later = max(ancestor, other)  # It cannot be an ancestor of the earlier entry.
            ancestor, other = min(ancestor, other), np.int64(backpointers[later].parent)
    while backpointers[ancestor].token == MERGE:
        ancestor = np.int64(backpointers[ancestor].parent)
    if truncate_history and backpointers[ancestor].parent > 0:
        backpointers[backpointers[ancestor].parent].parent = 0
    return backpointers[ancestor].frame


@kernel
def find_agreement_frame(
    backpointers: np.ndarray,
    index: int,
    other_backpointers: np.ndarray,
    other_hypotheses: np.ndarray,
    first_frame: int,
) -> int:
    """Return the frame of the last token up to which two searches' paths are equal.

    The paths are that to `backpointers[index]` and those of all `other_hypotheses`, which have no
    MERGE entries. They are known to be equal up to and including `first_frame`.
    """
    agreement_frame, other_index = first_frame, to_int64(other_hypotheses[0].backpointer)
    while True:
        entry, other = backpointers[index], other_backpointers[other_index]
        if entry.token == MERGE:
            index = to_int64(entry.parent)
            continue
        if max(entry.frame, other.frame) <= first_frame:
            break
        is_equal = (entry.frame, entry.token, entry.word) == (other.frame, other.token, other.word)
        agreement_frame = max(agreement_frame, entry.frame) if is_equal else first_frame
        index = to_int64(entry.parent) if entry.frame >= other.frame else index
        other_index = to_int64(other.parent) if other.frame >= entry.frame else other_index
    count = len(other_hypotheses)
    return min(
        agreement_frame,
        find_common_ancestor_frame(other_backpointers, other_hypotheses, count, False),
    )


@kernel
def collect_garbage(
    backpointers: np.ndarray, hypotheses: np.ndarray, new_indices: np.ndarray
) -> int:
    """Mark and compact the entries that are reachable from `hypotheses`, and return their count.

    `new_indices` is zeroed scratch memory, with one int32 for each entry in use.
    """
    for hypothesis in hypotheses:
        new_indices[hypothesis.backpointer] = 1
    for index in range(len(new_indices) - 1, 0, -1):
        if new_indices[index]:
            new_indices[backpointers[index].parent] = 1
            if backpointers[index].token == MERGE:
                new_indices[backpointers[index].alternative] = 1
    new_indices[0] = 0  # The root does not move.
    count = 1
    for index in range(1, len(new_indices)):
        if new_indices[index]:
            old, new = backpointers[index], backpointers[count]
            new.parent, new.token, new.word = new_indices[old.parent], old.token, old.word
            new.frame = new_indices[old.alternative] if old.token == MERGE else old.frame
            new_indices[index] = count
            count += 1
    for hypothesis in hypotheses:
        hypothesis.backpointer = new_indices[hypothesis.backpointer]
    return count
