"""The Python driver of the compiled CTC search: it owns the buffers, and grows them on demand."""

import numpy as np

from fltop.lm.callback import CallbackModel, CallbackSession
from fltop.options import MAX_FRAMES, SearchOptions
from fltop.pruning import Pruner
from fltop.pruning.restoration import fetch_missing_rows
from fltop.pruning.sparse_frames import NO_FRAMES, SparseFrames
from fltop.runtime.jit import specialize_kernel
from fltop.runtime.threads import raise_if_cancelled
from fltop.search.adaptive_beam import MAX_EXHAUSTIVE_TRIE_FAN_OUT, MIN_SIZE, create_adaptive_beam
from fltop.search.backpointers import (
    BEFORE_START,
    NO_ID,
    Paths,
    allocate_paths,
    find_agreement_frame,
)
from fltop.search.beam import create_beam, grow_buffers
from fltop.search.ctc.beam_search import ADVANCE, FINISH, PEEK, search_frames
from fltop.search.ctc.context_graph import ContextGraph
from fltop.search.ctc.lm_state import compact_lm_states, create_lm_scorer
from fltop.search.ctc.model import SearchModel
from fltop.search.ctc.nbest import find_nbest
from fltop.search.ctc.transitions import CURSOR, SearchState
from fltop.search.interface import BestPaths, index_paths
from fltop.search.lattice import get_lattice, merge_lattices

_EDGE_TOKEN_COUNT = 2  # A path has at most one token per frame, plus a separator at each end.
_MAX_REUSED_TOKENS = 1 << 14  # Larger path buffers are not kept between calls.


class CtcSearch:
    """The `Search` through a lexicon trie. With `is_small` it starts with minimal buffers."""

    pruner: Pruner

    def __init__(self, model: SearchModel, options: SearchOptions, is_small: bool = False) -> None:
        self._model, self._nbest, log_add = model, options["nbest"], options["log_add"]
        self._callback_lm = model.lm.lm if isinstance(model.lm, CallbackModel) else None
        self._session: CallbackSession | None = None
        # `log_add` sums per token sequence, and several sequences can have the same text.
        self._merges_texts = log_add and not (model.has_words or model.outputs_tokens)
        self._needs_nbest = self._nbest > 1 or self._merges_texts
        self.accepts_batches = self._callback_lm is None and not self._needs_nbest
        # The kernel stores the hypothesis count of each frame that is within this array's length.
        self.beam_sizes = np.empty(0, np.int32)
        # The size and the threshold are placeholders: `resize_beam` sets them in each frame.
        self.beam = create_beam(1, 0, log_add, self._nbest > 1, is_small)
        adaptive_beam = create_adaptive_beam(
            options, bool(model.lm), model.has_words, model.lexicon_size, MIN_SIZE
        )
        # A tree has one arc into each node, and each word adds one back to the root.
        fan_out = 1 + len(model.trie.endings) / len(model.trie.nodes)
        is_closed = model.lexicon_size < np.inf
        adaptive_beam["is_exhaustive"] = is_closed and fan_out <= MAX_EXHAUSTIVE_TRIE_FAN_OUT
        adaptive_beam["is_memoryless"] = model.outputs_tokens and not model.lm and self._nbest == 1
        # An adaptive beam takes other decisions for an n-best list, and could lose the 1-best path.
        is_adaptive = options["beam_size"] is None and (model.has_words or model.lm)
        self._one_best_search = None
        if self._nbest > 1 and is_adaptive and not self._merges_texts:
            self._one_best_search = CtcSearch(model, options | {"nbest": 1}, is_small)
        cursors = _create_cursor(model, options["sil_score"])
        scorer = create_lm_scorer(model.lm, options["lm_weight"])
        self._state = SearchState(cursors, adaptive_beam, model.trie, scorer, self.beam)
        self._cursor, self._frame_count = cursors[0], 0
        self._is_started = cursors["is_started"]  # A view is faster to set than a record field.
        self._buffers = allocate_paths(1, 0)
        self._max_reused_tokens = 0 if is_small else _MAX_REUSED_TOKENS
        self.set_context_graph(None)

    @property
    def had_speech(self) -> bool:
        return bool(self._cursor["had_speech"])

    def set_context_graph(self, context_graph: ContextGraph | None) -> None:
        """Replace the hotwords by `context_graph`. Call it only between utterances."""
        # An open vocabulary and hotwords each select a separately compiled kernel.
        name = ("open" if self._model.expander else "closed") + "-hot" * bool(context_graph)
        self._context_graph, self._kernel = context_graph, specialize_kernel(search_frames, name)
        if self._one_best_search:
            self._one_best_search.set_context_graph(context_graph)

    def init_decoding(self) -> None:
        # The kernel resets the beam and the LM states when it sees that `is_started` is False.
        self._is_started[0], self._frame_count, self._session = False, 0, None
        if self._one_best_search:
            self._one_best_search.init_decoding()

    def advance_decoding(self, sparse: SparseFrames) -> None:
        self.advance_and_trace_back(sparse, BEFORE_START, self._buffers, ADVANCE)

    def advance_and_trace_back(
        self, sparse: SparseFrames, first_frame: int, paths: Paths, mode: int = PEEK
    ) -> None:
        """`advance_decoding`, which also writes the best path from `first_frame` on to `paths`."""
        if self._one_best_search:  # It runs first, since both searches restore tokens in `sparse`.
            self._one_best_search.advance_decoding(sparse)
        self._search_frames(sparse, paths, mode, first_frame)

    def finalize_decoding(self, sparse: SparseFrames = NO_FRAMES, mode: int = FINISH) -> BestPaths:
        if self._one_best_search:
            self._one_best_search.finalize_decoding(sparse, mode)
        # `spans` has a (start, stop) row of frame indices for each utterance.
        spans, buffers = sparse.spans, self._buffers
        frame_count = self._frame_count + spans.item(-1) - spans.item(0)
        capacity = frame_count + _EDGE_TOKEN_COUNT * len(spans)
        if capacity > len(buffers.tokens) or len(buffers.headers) != len(spans) + 1:
            buffers = allocate_paths(len(spans), capacity)
            if capacity <= self._max_reused_tokens:
                self._buffers = buffers
        self._search_frames(sparse, buffers, mode)
        if not self._needs_nbest:
            return index_paths(buffers, sparse)
        candidates, backpointers = get_lattice(self.beam)
        if self._one_best_search:
            other = get_lattice(self._one_best_search.beam)
            candidates, backpointers = merge_lattices(candidates, backpointers, *other)
        nbest = find_nbest(
            candidates, backpointers, self._model.spellings, self._nbest, self._merges_texts
        )
        is_reordered = self._merges_texts or self._one_best_search
        paths = index_paths(nbest.write_paths(0, 1) if is_reordered else buffers, sparse)
        paths.nbest = nbest if self._nbest > 1 else None
        return paths

    def get_best_paths(self) -> BestPaths:
        return self.finalize_decoding(NO_FRAMES, PEEK)

    def find_max_stable_frame(self, first_frame: int) -> int:
        """Return the frame from which on the 1-best search could still replace the best path.

        The two searches' paths must be equal up to and including `first_frame`.
        """
        if self._one_best_search is None:
            return MAX_FRAMES
        index, other = self.beam.hypotheses["backpointer"].item(0), self._one_best_search.beam
        other_hypotheses = other.hypotheses[: other.state[0]["hypothesis_count"]]
        return find_agreement_frame(
            self.beam.backpointers, index, other.backpointers, other_hypotheses, first_frame
        )

    def list_token_starts(self, first_frame: int) -> np.ndarray:
        """Return the frames from `first_frame` on in which any back-pointer starts a token."""
        frames = self.beam.backpointers["frame"][: self.beam.state[0]["backpointer_count"]]
        return frames[frames >= first_frame]

    def prune_divergent_hypotheses(self, frame: int) -> None:
        """Keep the hypotheses that share the best one's path before `frame`. Needs `nbest=1`."""
        state, backpointers = self.beam.state[0], self.beam.backpointers
        hypotheses = self.beam.hypotheses[: state["hypothesis_count"]]
        frames, parents = backpointers["frame"], backpointers["parent"]
        ancestors = hypotheses["backpointer"].copy()
        while (is_recent := frames[ancestors] >= frame).any():
            ancestors[is_recent] = parents[ancestors[is_recent]]
        records = hypotheses.view(f"V{hypotheses.itemsize}")  # The fields overlap.
        kept = records[ancestors == ancestors[0]]
        records[: len(kept)], state["hypothesis_count"] = kept, len(kept)

    def _search_frames(
        self, sparse: SparseFrames, paths: Paths, mode: int, first_frame: int = BEFORE_START
    ) -> None:
        if mode != FINISH:
            self._frame_count += sparse.spans.item(1) - sparse.spans.item(0)
        if self._callback_lm is None:
            return self._run_kernel(sparse, paths, mode, first_frame)
        with CallbackSession.lock:
            if self._session is None:
                self._session = CallbackSession(self._callback_lm, self._state.scorer.reply)
                self._state.scorer.state["callback"] = self._session.address
            self._run_kernel(sparse, paths, mode, first_frame)
            self._session = None if mode == FINISH else self._session

    def _run_kernel(self, sparse: SparseFrames, paths: Paths, mode: int, first_frame: int) -> None:
        """Call the kernel until it has consumed `sparse`. It returns early if a buffer is full."""
        expander, sizes, last_position = self._model.expander, self.beam_sizes, None
        while not self._kernel(
            self._state, expander, self._context_graph, sparse, paths, sizes, mode, first_frame
        ):
            position = self._cursor["utterance"], self._cursor["chunk_offset"]
            fetch_missing_rows(sparse)
            self._handle_aborted_step(has_advanced=position != last_position)
            last_position = position

    def _handle_aborted_step(self, has_advanced: bool) -> None:
        """Raise the LM's error if there is one, or else grow the buffer that is full."""
        raise_if_cancelled()
        scorer, beam = self._state.scorer, self.beam
        if self._session is not None and self._session.errors:
            raise self._session.errors[0]
        if scorer.state[0]["failed"]:
            raise ValueError("the language model is corrupt or faulty: it gave NaN or +inf")
        if scorer.state[0]["buffer_offset"] >= len(scorer.contexts):
            hypotheses = beam.hypotheses[: beam.state[0]["hypothesis_count"]]
            scorer = compact_lm_states(scorer, hypotheses, has_advanced)
        self.beam = grow_buffers(beam)
        self._state = self._state._replace(scorer=scorer, beam=self.beam)


def _create_cursor(model: SearchModel, sil_score: float) -> np.ndarray:
    """Return an array of one CURSOR, with the fields set that do not change during a search."""
    tokens, compatibility, cursor = model.tokens, model.compatibility, np.zeros(1, CURSOR)
    cursor["blank"], cursor["sil_score"] = tokens.blank, sil_score
    cursor["separator"] = NO_ID if tokens.separator is None else tokens.separator
    cursor["edge_token"] = cursor["separator"] if compatibility.pads_with_separator else NO_ID
    cursor["max_bonus"] = model.max_bonus + max(sil_score, 0)
    cursor["blank_skip_threshold"] = threshold = compatibility.log_blank_skip_threshold
    cursor["max_skipped_token_score"] = np.log(1.01 - np.exp(min(threshold, 0)))
    return cursor
