"""The interface that both searches implement, and the path type that both return.

    search.init_decoding()
    search.advance_decoding(sparse)     # Once for each chunk.
    paths = search.finalize_decoding()

An offline call passes its only chunk to `finalize_decoding`.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from fltop.pruning import Pruner
from fltop.pruning.sparse_frames import NO_FRAMES, SparseFrames
from fltop.search.backpointers import Paths
from fltop.search.beam import Beam


class GraphOutput(NamedTuple):
    """What only a path through a decoding graph has."""

    # (N, 3): each output label, the frame of its arc, and its entry frame. That is the last frame
    # since the previous label before which the path was in a final state, or else NO_ID.
    labels: np.ndarray
    graph_score: float  # The sum of the arcs' scores.


@dataclass(slots=True)
class BestPaths:
    """The best paths of one or more utterances.

    The arrays may be the search's buffers, so copy whatever must outlive its next call.

    Attributes:
        utterances: for each utterance its paths, best first, as `(score, token_slice, word_slice)`.
            `token_slice` indexes `tokens` and `token_frames`, and `word_slice` indexes `words`.
        token_offset: the index in `buffers` of the first of `tokens`.
        words: the word ids of all paths. Without a lexicon, each token counts as a word.
        buffers: the same paths in the layout that the kernels read and write.
        sparse: the frames that were passed to `finalize_decoding`.
        nbest: if the CTC search has `nbest > 1`, the `NbestList` of the single utterance. The other
            attributes then hold only the best path, until `expand_nbest` is called.
        graph_output: set by the graph search, which returns one path at a time.
    """

    utterances: list[list[tuple[float, slice, slice]]]
    token_offset: int
    words: np.ndarray
    buffers: Paths
    sparse: SparseFrames
    nbest: Any = None
    graph_output: GraphOutput | None = None

    @property
    def tokens(self) -> np.ndarray:
        """The token ids of all paths, without blanks and repeats."""
        return self.buffers.tokens[self.token_offset :]

    @property
    def token_frames(self) -> np.ndarray:
        """The frame in which each of `tokens` starts."""
        return self.buffers.frames[self.token_offset :]

    def expand_nbest(self) -> "BestPaths":
        """Return these paths with every entry of `nbest` written out."""
        return self if self.nbest is None else index_paths(self.nbest.write_paths(), self.sparse)


class Search(Protocol):
    """The state and the buffers of one search. It is not thread-safe.

    A search that has raised an exception is in an undefined state, and must be discarded.
    """

    pruner: Pruner  # Set by the engine, which pools each search together with its input buffers.
    beam: Beam
    accepts_batches: bool  # Whether `finalize_decoding` can take several whole utterances at once.

    @property
    def had_speech(self) -> bool:
        """Whether the best token of any frame of the current utterance was speech."""

    def init_decoding(self) -> None:
        """Start a new utterance."""

    def advance_decoding(self, sparse: SparseFrames) -> None:
        """Decode the next frames of the utterance."""

    def finalize_decoding(self, sparse: SparseFrames = NO_FRAMES) -> BestPaths:
        """Decode the last frames of the utterance, if there are any, and end it."""

    def get_best_paths(self) -> BestPaths:
        """Return what `finalize_decoding()` would, but leave the utterance open."""


def index_paths(buffers: Paths, sparse: SparseFrames) -> BestPaths:
    """Index `buffers`, which hold one path per utterance of `sparse`, or all paths of just one."""
    headers, paths = buffers.headers.tolist(), []
    # Traceback fills the buffers from their ends, so the last path has the lowest indices.
    _, token_offset, word_offset = headers[-1]
    _, token_stop, word_stop = headers[0]
    for score, token_start, word_start in headers[1:]:
        token_slice = slice(token_start - token_offset, token_stop - token_offset)
        paths.append((score, token_slice, slice(word_start - word_offset, word_stop - word_offset)))
        token_stop, word_stop = token_start, word_start
    utterances = [paths] if len(sparse.spans) == 1 else [[path] for path in paths]
    return BestPaths(utterances, token_offset, buffers.words[word_offset:], buffers, sparse)
