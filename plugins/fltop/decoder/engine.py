"""The pipeline behind the decoders and the plugins: prune, search, and build the results.

    (T, V) emissions -> `Pruner` -> `SparseFrames` -> `Search` -> `BestPaths` -> `build` -> results

`SparseFrames` holds each frame's blank score and its survivors, the tokens that pruning has kept.
`CtcEngine` in `model.py` and `GraphEngine` in `graph_decoder.py` supply the search.
"""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from fltop.decoder.results import ResultBuilder
from fltop.options import HotwordSource, PruningRule
from fltop.pruning import (
    Pruner,
    SparseFrames,
    count_utterances,
    make_batch,
    map_pruned_sub_batches,
    prune_batch,
)
from fltop.pruning.emissions import Array, CpuBatch, CudaBatch
from fltop.runtime.validation import WarnOnError
from fltop.search.interface import BestPaths, Search
from fltop.vocabulary.tokens import Tokens

__all__ = ["BestPaths", "BuildResults", "Engine", "find_speech_frames"]

Result = TypeVar("Result")
# Returns one result per utterance. The results must not share memory with the paths.
BuildResults = Callable[[BestPaths], list[Result]]

_MAX_POOLED_BYTES = 1 << 26  # A search that has grown beyond this is not kept for reuse.
_MAX_POOLED_SMALL_SEARCHES = 64


class Engine(ABC):
    """Decodes emissions with a pool of searches. It is thread-safe, and can be pickled.

    A subclass supplies the kind of search, `rule` and `results`. `typical_beam_size` estimates the
    cost of a frame, which decides how a batch is split among threads.
    """

    rule: PruningRule
    results: ResultBuilder

    def __init__(self, tokens: Tokens, typical_beam_size: int, warn_on_error: WarnOnError) -> None:
        self.tokens, self.warn_on_error = tokens, warn_on_error
        self._typical_beam_size = typical_beam_size
        self._pool: deque[Search] = deque()
        self._small_pool: deque[Search] = deque(maxlen=_MAX_POOLED_SMALL_SEARCHES)

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        """`state` is a `SourceDigestGuard`, followed by the arguments of the constructor."""
        type(self).__init__(self, *state[1:])

    def decode_utterance(
        self, emissions: Array, build: BuildResults[Result], ndim: int = 2
    ) -> Result:
        """Return the result of `build` for (T, V) emissions, or (1, T, V) ones if `ndim` is 3."""
        search = self.acquire_search()
        [result] = self._run_search(search, search.pruner.prune(emissions, ndim), build, None, 0)
        self.release_search(search)
        return result

    def decode_batch(
        self,
        batch: Array | Sequence[Array],
        lengths: Array | None,
        threads: int | None,
        build: BuildResults[Result],
        names: Sequence[object] | None = None,
    ) -> list[Result]:
        """Return the result of `build` for each utterance. It is called on the worker threads.

        The other arguments are those of `Decoder.decode_batch`.
        """
        is_single = lengths is names is None and getattr(batch, "shape", ())[:1] == (1,)
        if is_single and threads in (None, 1):
            return [self.decode_utterance(batch, build, 3)]
        return self.decode_validated_batch(self._make_batch(batch, lengths), threads, build, names)

    def decode_validated_batch(
        self,
        batch: CpuBatch | CudaBatch | SparseFrames,
        threads: int | None,
        build: BuildResults[Result],
        names: Sequence[object] | None = None,
    ) -> list[Result]:
        """`decode_batch` for the result of `make_batch` or of `prune_batch`."""
        if names is not None and len(names) != count_utterances(batch):
            raise ValueError(
                f"there are {len(names)} names for {count_utterances(batch)} utterances"
            )

        def decode_sub_batch(sparse: SparseFrames, first_index: int) -> list[Result]:
            search, results = self.acquire_search(), []
            step = len(sparse.spans) if search.accepts_batches else 1
            for index in range(0, len(sparse.spans), step):
                chunk = (
                    sparse if search.accepts_batches else sparse.slice_utterances(index, index + 1)
                )
                results += self._run_search(search, chunk, build, names, first_index + index)
            self.release_search(search)
            return results

        return map_pruned_sub_batches(
            decode_sub_batch, batch, self.rule, self.tokens.blank, threads, self._typical_beam_size
        )

    def with_hotwords(self, source: HotwordSource) -> "Engine":
        """Return an engine with other hotwords, if the kind of search supports them."""
        raise ValueError("a graph search takes no hotwords; compile them into the graph")

    def prune_batch(self, batch: Array, lengths: Array | None = None) -> SparseFrames:
        return prune_batch(self._make_batch(batch, lengths), self.rule, self.tokens.blank)

    def acquire_search(self, is_small: bool = False) -> Search:
        """Take a search from the pool. `is_small` minimizes its buffers, as for a stream."""
        try:
            search = (self._small_pool if is_small else self._pool).pop()
            # Engines with other hotwords share the pools. Each has a separate `rule` object, whose
            # identity therefore tells whether this engine has configured `search`.
            if search.pruner.rule is self.rule:
                return search
        except IndexError:
            search = self._create_search(is_small)
        self._configure_search(search)
        return search

    def release_search(self, search: Search, is_small: bool = False) -> None:
        """Return a search to the pool. One that has raised an exception must not be released."""
        size = search.beam.backpointers.nbytes + search.beam.slots.nbytes
        if size * (_MAX_POOLED_SMALL_SEARCHES if is_small else 1) < _MAX_POOLED_BYTES:
            (self._small_pool if is_small else self._pool).append(search)

    @abstractmethod
    def log_warnings(
        self, search: Any, paths: BestPaths, names: Sequence[object] | None, first_index: int
    ) -> None:
        """Warn about the `paths` that `search` has just finalized, if they are empty or partial.

        They belong to the utterances from `first_index` on, whose `names` default to their indices.
        """

    @abstractmethod
    def _create_search(self, is_small: bool) -> Search: ...

    def _configure_search(self, search: Any) -> None:
        search.pruner = Pruner(
            self.rule, self.tokens.blank, len(self.tokens.names), self.warn_on_error
        )

    def _make_batch(self, batch: Any, lengths: Array | None) -> CpuBatch | CudaBatch:
        validated = make_batch(batch, lengths, len(self.tokens.names))
        validated.warn_on_error = self.warn_on_error
        return validated

    def _run_search(
        self,
        search: Search,
        sparse: SparseFrames,
        build: BuildResults[Result],
        names: Sequence[object] | None,
        first_index: int,
    ) -> list[Result]:
        """Decode the whole utterances in `sparse`, which start at `first_index` in the batch."""
        search.init_decoding()
        paths = search.finalize_decoding(sparse)
        self.log_warnings(search, paths, names, first_index)
        return build(paths)


def find_speech_frames(sparse: SparseFrames, index: int, separator: int | None) -> np.ndarray:
    """For each frame of utterance `index`, whether its best token is not blank or `separator`."""
    frames = sparse.frames[slice(*sparse.spans[index])]
    is_speech = frames["best"] > frames["blank"]
    best_tokens = sparse.survivors["token"][frames["first"][is_speech]]
    is_speech[is_speech.nonzero()] = best_tokens != separator
    return is_speech
