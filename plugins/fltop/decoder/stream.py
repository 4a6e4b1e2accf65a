"""Decoding one utterance while its frames arrive, with either search, and endpointing."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import Any, NamedTuple, NoReturn

import numpy as np

from fltop.alignment.words import Word
from fltop.decoder.engine import BuildResults, Engine
from fltop.decoder.results import Hypothesis, concatenate_hypotheses
from fltop.options import MAX_FRAMES, HotwordSource
from fltop.pruning import SparseFrames
from fltop.pruning.emissions import Array
from fltop.runtime.threads import create_fork_safe_lock
from fltop.runtime.validation import check_count
from fltop.search.interface import BestPaths, Search
from fltop.vocabulary.tokens import Tokens

# A turn that is this close to `max_turn` ends before the next word. Few words are longer.
_MAX_WORD_FRAMES = 75


class _FinalAndTail(NamedTuple):
    final: list[Word]
    tail: list[Word]


class Update(_FinalAndTail):
    """What `Stream.feed` returns. It unpacks as the pair `final, tail`.

    Attributes:
        final: the words that have just become final. Each is reported once.
        tail: the best hypothesis for the words after them. It replaces the previous tail.
        turns: the turns that ended in this chunk, in a stream with `endpoint` or `max_turn`. Each
            is a list of hypotheses, as from `Decoder.decode`, with times from the stream's start.

    Example:
        final, tail = stream.feed(chunk)
    """

    __module__ = "fltop"  # Pickles store this path, so it must not depend on the layout.

    turns: Sequence[list[Hypothesis]] = ()


_NO_UPDATE = Update([], [])


class Stream:
    """One utterance whose frames arrive in chunks. A decoder's method `stream` creates it.

    Its results do not depend on the chunk sizes. Without `endpoint` and `max_turn`, it ends with
    the result that `decode` returns for all its frames.

    Example:
        stream = decoder.stream()
        for chunk in chunks:
            print(stream.feed(chunk).final)
        print(stream.finish()[0].text)
    """

    def __init__(
        self,
        engine: Engine,
        endpoint: int | None = None,
        max_turn: int | None = None,
        build: BuildResults[Any] | None = None,
    ) -> None:
        """A plugin passes `build` to get its own result type. The stream then tracks no words."""
        self._engine, self._build, self._lock = engine, build, create_fork_safe_lock()
        self._next_engine = engine  # The engine of the next turn, whose hotwords may differ.
        has_turns = endpoint is not None or max_turn is not None
        self._endpointer = _Endpointer(endpoint, max_turn, engine.tokens) if has_turns else None
        self._turns: list[list[Hypothesis]] = []  # The ended turns that have words.
        self._frame_count = 0
        self._search: Search | None = engine.acquire_search(is_small=True)
        self._start_turn(self._search, 0)

    @property
    def frames(self) -> int:
        """The number of frames that have been fed."""
        return self._frame_count

    def feed(self, chunk: Array) -> Update:
        """Decode the next frames. If they are rejected, the stream is unchanged.

        Args:
            chunk: (T, V) emissions, of any length.
        """
        with self._lock:
            search = self._search or self._raise_closed()
            sparse = search.pruner.prune(chunk)
            if (frame_count := self._frame_count + len(sparse.frames)) > MAX_FRAMES:
                raise ValueError(
                    f"a stream may have up to {MAX_FRAMES:,} frames, not {frame_count:,}"
                )
            self._search = None  # An exception from here on leaves the search in mid-chunk.
            if self._build:
                search.advance_decoding(sparse)
                update = _NO_UPDATE
            elif self._endpointer and (ends := self._find_turn_ends(self._endpointer, sparse)):
                search, update = self._feed_turns(search, chunk, ends)
            else:  # `tuple.__new__` is twice as fast as the constructor.
                update = tuple.__new__(Update, self._tracker.advance(sparse))
            self._search, self._frame_count = search, frame_count
            return update

    def set_hotwords(self, hotwords: HotwordSource) -> None:
        """Replace the hotwords from the next turn on. A turn starts at its first speech frame.

        Args:
            hotwords: as for `Decoder`. An empty list removes them.

        Example:
            stream.set_hotwords(["yes", "no"])
        """
        with self._lock:
            if self._search is None:
                self._raise_closed()
            if self._endpointer is None:
                raise ValueError("set_hotwords needs a stream with an endpoint or a max_turn")
            self._next_engine = self._next_engine.with_hotwords(hotwords)

    def result(self) -> Hypothesis:
        """Return the best hypothesis if the utterance ended here. The stream stays open."""
        return self.get_partial_results(1)[0]

    def finish(self) -> list[Hypothesis]:
        """End the utterance, and return up to `nbest` hypotheses for all of it, the best first."""
        with self._lock:
            search, self._search = self._search or self._raise_closed(), None
            hypotheses = self._finish_turn(search)
            self._engine.release_search(search, is_small=True)
            return self._prepend_ended_turns(hypotheses)

    def get_partial_results(self, max_count: int | None = None) -> list[Hypothesis]:
        """Return what `finish` would, but leave the stream open.

        Args:
            max_count: the maximum number of hypotheses. The default is `nbest`.
        """
        with self._lock:
            paths = (self._search or self._raise_closed()).get_best_paths()
            return self._prepend_ended_turns(self._build_hypotheses(paths)[:max_count])[:max_count]

    def _raise_closed(self) -> NoReturn:
        raise ValueError("the stream has finished or failed; decoder.stream() opens another")

    def _start_turn(self, search: Search, first_frame: int) -> None:
        """Start a new utterance of the search, which counts its frames from 0 again."""
        search.init_decoding()
        self._is_first_turn = first_frame == 0
        if not self._build:
            self._tracker = self._engine.results.create_word_tracker(search, first_frame)

    def _finish_turn(self, search: Search) -> list[Hypothesis]:
        paths = search.finalize_decoding()
        if self._is_first_turn or search.had_speech:  # The pause after the last turn is no failure.
            self._engine.log_warnings(search, paths, ["of a stream"], 0)
        return self._build_hypotheses(paths)

    def _find_turn_ends(self, endpointer: "_Endpointer", sparse: SparseFrames) -> list[int]:
        # New hotwords need a new utterance of the search, which can start anywhere between turns.
        needs_restart = self._next_engine is not self._engine and not endpointer.turn_frames
        return [0] * needs_restart + list(endpointer.find_turn_ends(sparse))

    def _feed_turns(self, search: Search, chunk: Array, ends: list[int]) -> tuple[Search, Update]:
        """Decode `chunk` as if it had been split at the frames `ends`, where turns end."""
        final, turns = [], []
        for start, stop in pairwise([0, *ends]):
            final += self._tracker.advance(search.pruner.prune(chunk[start:stop]))[0]
            turn = self._finish_turn(search)
            final += turn[0].words[self._tracker.final_word_count :]
            turns += [turn] if turn[0].text else []
            if self._next_engine is not self._engine:
                self._engine.release_search(search, is_small=True)
                self._engine = self._next_engine
                search = self._engine.acquire_search(is_small=True)
            self._start_turn(search, self._frame_count + stop)
        self._turns += map(list, turns)
        words, tail = self._tracker.advance(search.pruner.prune(chunk[ends[-1] :]))
        update = Update(final + words, tail)
        update.turns = turns
        return search, update

    def _build_hypotheses(self, paths: BestPaths) -> list[Hypothesis]:
        if self._build:
            return self._build(paths)[0]
        return self._engine.results.build_stream_hypotheses(paths, self._tracker)

    def _prepend_ended_turns(self, hypotheses: list[Hypothesis]) -> list[Hypothesis]:
        """Return hypotheses of the whole stream, which differ only in the last turn with words."""
        if not self._turns:
            return hypotheses
        *earlier_turns, last_turn = (
            [*self._turns, hypotheses] if hypotheses[0].text else self._turns
        )
        prefix = [turn[0] for turn in earlier_turns]
        return [concatenate_hypotheses([*prefix, hypothesis]) for hypothesis in last_turn]


GraphStream = Stream  # The public name of the type that `GraphDecoder.stream` returns.


class _Endpointer:
    """Finds the ends of turns from each frame's best token. A turn starts at a speech frame.

    Args:
        endpoint: a turn ends after this many blank frames since the last speech frame. The
            separator neither counts nor resets the count, as models emit it anywhere in a pause.
        max_turn: a turn ends after this many frames, or shortly before that at a word boundary.
        tokens: the model's tokens.
    """

    def __init__(self, endpoint: int | None, max_turn: int | None, tokens: Tokens) -> None:
        for name, value in ("endpoint", endpoint), ("max_turn", max_turn):
            if value is not None:
                check_count(name, value)
        self._endpoint, self._max_turn, self._tokens = endpoint, max_turn or MAX_FRAMES, tokens
        self._soft_max_turn = self._max_turn - min(self._max_turn // 2, _MAX_WORD_FRAMES)
        self.turn_frames = 0  # It is 0 between turns.
        self._blank_count, self._last_token, self._follows_blank = 0, tokens.blank, True

    def find_turn_ends(self, chunk: SparseFrames) -> Iterator[int]:
        """Yield the number of frames of `chunk` that precede each end of a turn."""
        blank, separator, frames = self._tokens.blank, self._tokens.separator, chunk.frames
        best_tokens, has_token = np.full(len(frames), blank), frames["best"] > frames["blank"]
        best_tokens[has_token] = chunk.survivors["token"][frames["first"][has_token]]
        for index, token in enumerate(best_tokens.tolist()):
            if token == blank:
                self._blank_count, self._follows_blank = self._blank_count + 1, True
            else:
                if token != separator:
                    if self.turn_frames >= self._soft_max_turn and self._starts_word(token):
                        self.turn_frames = 0
                        yield index
                    self._blank_count = 0
                self._last_token, self._follows_blank = token, False
            if self.turn_frames or token not in (blank, separator):
                self.turn_frames += 1
                if self._blank_count == self._endpoint or self.turn_frames == self._max_turn:
                    self.turn_frames = 0
                    yield index + 1

    def _starts_word(self, token: int) -> bool:
        is_repeat = token == self._last_token and not self._follows_blank
        return not is_repeat and self._tokens.may_begin_word(self._last_token, token)
