"""`Hypothesis`, and the builder that turns the paths of either search into hypotheses or texts."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from itertools import pairwise, zip_longest
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from fltop.alignment.forced.aligner import Line
from fltop.alignment.incremental import CtcWordTracker, GraphWordTracker
from fltop.alignment.tokens import NO_SILENCE, NbestAlignments, Silence, align_paths
from fltop.alignment.words import GraphWordSegmenter, Word, WordReader
from fltop.options import SearchOptions
from fltop.search.backpointers import NO_ID, Paths
from fltop.search.ctc.context_graph import CompiledHotwords
from fltop.search.ctc.model import SearchModel
from fltop.search.ctc.nbest import concatenate_token_bytes
from fltop.search.ctc.rescoring import PathRescorer
from fltop.search.interface import BestPaths, GraphOutput
from fltop.vocabulary.normalization import IDEOGRAPHIC, are_unspaced, is_unspaced
from fltop.vocabulary.tokens import Tokens


class _LazyFields:
    """Computes the fields other than `text` and `score` on first access, as few callers read them.

    `_source` is `(reader, alignments, key, score)`. `alignments[key]` holds the ALIGNED_TOKEN
    records of the path, from which the methods of `reader` compute the fields.
    """

    __slots__ = ("_source",)
    _source: tuple[Any, Any, slice | int, float]

    if not TYPE_CHECKING:  # A type checker would otherwise accept any attribute name.

        def __getattr__(self, name: str) -> Any:
            if name not in ("tokens", "words", "acoustic_score", "lm_score", "lines"):
                raise AttributeError(f"'Hypothesis' object has no attribute {name!r}")
            reader, alignments, key, score = self._source
            if name == "tokens":
                self.tokens = alignments[key]["token"].tolist()
            elif name == "words":
                self.words = reader.read_words(alignments[key])
            elif name == "lines":
                self.lines = []
            elif name == "lm_score":
                self.lm_score = reader.compute_lm_score(alignments[key])
            else:
                self.acoustic_score = score - reader.compute_non_acoustic_score(alignments[key])
            return getattr(self, name)


@dataclass(slots=True)
class Hypothesis(_LazyFields):
    """One transcript of an utterance. It can be pickled, and later versions of fltop can load it.

    Attributes:
        text: the transcript.
        tokens: the ids of its tokens, without blanks and repeats.
        score: the objective that the search maximised.
        words: its words, with their times and confidence.
        acoustic_score: the emissions' part of the score, as a natural logarithm.
        lm_score: the LM's log10 probability of the sentence and its end, without the weight.
        lines: the lines of the transcript if this is a result of `align_text`, and otherwise empty.

    Example:
        best = max(decoder.decode(emissions), key=lambda hypothesis: hypothesis.acoustic_score)
    """

    __module__ = "fltop"  # Pickles store this path, so it must not depend on the layout.

    text: str
    tokens: list[int]
    score: float
    words: list[Word] = field(default_factory=list, repr=False)
    acoustic_score: float = field(default=math.nan, repr=False, compare=False)
    lm_score: float = field(default=math.nan, repr=False, compare=False)
    lines: list[Line] = field(default_factory=list, repr=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return Hypothesis, tuple(getattr(self, attribute.name) for attribute in fields(self))


def _create_hypothesis(
    text: str, score: float, reader: Any, alignments: Any, key: slice | int
) -> Hypothesis:
    hypothesis: Any = object.__new__(Hypothesis)  # The constructor would set the lazy fields.
    hypothesis.text, hypothesis.score = text, score
    hypothesis._source = reader, alignments, key, score
    return hypothesis


def concatenate_hypotheses(turns: Sequence[Hypothesis]) -> Hypothesis:
    """Return one hypothesis for consecutive `turns`, with the sums of their scores."""
    return Hypothesis(
        " ".join(turn.text for turn in turns if turn.text),
        [token for turn in turns for token in turn.tokens],
        sum(turn.score for turn in turns),
        [word for turn in turns for word in turn.words],
        sum(turn.acoustic_score for turn in turns),
        sum(turn.lm_score for turn in turns),
    )


def get_word_spans(hypothesis: Hypothesis) -> np.ndarray:
    """Return a WORD_SPAN for each word of a result of `CtcResultBuilder`, faster than `words`."""
    builder, alignments, key, _ = hypothesis._source
    return builder.word_reader.find_spans(alignments[key])


class ResultBuilder(ABC):
    """Turns `BestPaths` into results. A subclass interprets the word ids of its kind of search."""

    silence: Silence = NO_SILENCE
    _join_texts: Callable[[list[str]], str]

    def build_hypotheses(self, paths: BestPaths) -> list[list[Hypothesis]]:
        """Return the hypotheses of each utterance, best first."""
        reader = self._get_path_reader(paths)
        if paths.nbest is None:
            texts = self.get_word_texts(paths.words)
            aligned = align_paths(paths.buffers, paths.sparse, self.silence)
            return [
                [_create_hypothesis(self._join_texts(texts[words]), score, reader, aligned, tokens)]
                for [(score, tokens, words)] in paths.utterances
            ]
        hypotheses: list[Hypothesis] = []
        alignments = NbestAlignments(paths.nbest, paths.sparse, self.silence)
        for block in alignments.iterate_blocks():
            scores = block.headers["score"][1:].tolist()
            for text, score in zip(self._build_block_texts(block), scores, strict=True):
                rank = len(hypotheses)
                hypotheses.append(_create_hypothesis(text, score, reader, alignments, rank))
        return [self._remove_duplicates(hypotheses)]

    def build_best_texts(self, paths: BestPaths) -> list[str]:
        """Return the best text of each utterance, which needs no alignment."""
        texts = self.get_word_texts(paths.words)
        return [self._join_texts(texts[utterance[0][2]]) for utterance in paths.utterances]

    def build_nbest_texts(self, paths: BestPaths) -> list[list[str]]:
        """Return all texts of each utterance, best first."""
        if paths.nbest is None:
            return [[text] for text in self.build_best_texts(paths)]
        return [[hypothesis.text for hypothesis in self.build_hypotheses(paths)[0]]]

    @abstractmethod
    def get_word_texts(self, word_ids: np.ndarray) -> list[str]:
        """Return the texts of words, or of tokens if the search has no lexicon."""

    @abstractmethod
    def create_word_tracker(self, search: Any, frame_offset: int) -> Any:
        """Return the tracker for a turn of a stream, which starts at frame `frame_offset`."""

    @abstractmethod
    def build_stream_hypotheses(self, paths: BestPaths, tracker: Any) -> list[Hypothesis]:
        """Return the hypotheses of a turn, whose frames only `tracker` has kept."""

    def _remove_duplicates(self, hypotheses: list[Hypothesis]) -> list[Hypothesis]:
        """Remove the repeated texts that the search could not recognize as equal."""
        return hypotheses

    def _get_path_reader(self, paths: BestPaths) -> Any:
        """Return the object that computes the lazy fields of the hypotheses of `paths`."""
        return self

    def _build_block_texts(self, block: Paths) -> list[str]:
        starts = block.headers["first_word"]
        texts = self.get_word_texts(block.words[starts[-1] :])
        bounds = pairwise((starts - starts[-1]).tolist())
        return [self._join_texts(texts[start:stop]) for stop, start in bounds]


class CtcResultBuilder(ResultBuilder):
    def __init__(self, model: SearchModel, options: SearchOptions) -> None:
        self._model, self._nbest, separator = model, options["nbest"], model.tokens.separator
        self.silence = NO_ID if separator is None else separator, float(options["sil_score"])
        self._word_texts = model.words if model.lexicon else np.array(model.tokens.texts, object)
        self._join_texts = model.tokens.join_texts
        if model.lexicon:
            is_unspaced_text = are_unspaced(words := model.lexicon.words) or (
                model.tokens.marks_ideographs and IDEOGRAPHIC.search("".join(words))
            )
            self._join_texts = _join_unspaced_words if is_unspaced_text else " ".join
        self.word_reader, self._rescorer = WordReader(model.tokens), PathRescorer(model, options)
        self._hotwords: CompiledHotwords | None = None

    def with_hotwords(self, hotwords: CompiledHotwords | None) -> "CtcResultBuilder":
        """Return a builder that also knows the words which `hotwords` add to the lexicon."""
        builder = copy.copy(self)
        builder._hotwords = hotwords
        if self._model.lexicon:
            builder.word_reader = self.word_reader.with_lexicon(builder._get_word_text)
        return builder

    def get_word_texts(self, word_ids: np.ndarray) -> list[str]:
        if self._hotwords and self._hotwords.added_words:
            return list(map(self._get_word_text, word_ids.tolist()))
        # In an open vocabulary, an id is the token plus a multiple of the vocabulary size.
        return self._word_texts.take(word_ids, mode="wrap").tolist()

    def split_words(self, texts: list[str]) -> list[str]:
        """Return the words in one path's `get_word_texts`; none if the search has only tokens."""
        if self._model.open_vocabulary:
            return self._join_texts(texts).split()
        return texts if self._model.lexicon else []

    def create_word_tracker(self, search: Any, frame_offset: int) -> CtcWordTracker:
        # An n-best list needs the whole history, since its entries can differ anywhere.
        return CtcWordTracker(
            search, frame_offset, self.word_reader, self.silence, self._nbest == 1
        )

    def build_stream_hypotheses(
        self, paths: BestPaths, tracker: CtcWordTracker
    ) -> list[Hypothesis]:
        hypotheses = []
        for score, aligned in tracker.align_paths(paths.expand_nbest()):
            text = self._join_texts(self.get_word_texts(aligned["word"][aligned["word"] != NO_ID]))
            hypotheses.append(_create_hypothesis(text, score, self, aligned, slice(None)))
        return self._remove_duplicates(hypotheses)

    def read_words(self, aligned: np.ndarray) -> list[Word]:
        return self.word_reader.build_words(self.word_reader.find_spans(aligned), aligned["token"])

    def compute_lm_score(self, aligned: np.ndarray) -> float:
        return self._rescorer.compute_lm_score(self._hotwords, aligned)

    def compute_non_acoustic_score(self, aligned: np.ndarray) -> float:
        return self._rescorer.compute_non_acoustic_score(self._hotwords, aligned)

    def _remove_duplicates(self, hypotheses: list[Hypothesis]) -> list[Hypothesis]:
        if not self._model.tokens.marks_ideographs or self._model.outputs_tokens:
            return hypotheses
        best_by_text: dict[str, Hypothesis] = {}
        for hypothesis in hypotheses:
            best_by_text.setdefault(hypothesis.text, hypothesis)
        return list(best_by_text.values())

    def _get_word_text(self, word_id: int) -> str:
        if self._hotwords and word_id >= len(self._word_texts):
            return self._hotwords.added_words[word_id - len(self._word_texts)]
        return self._word_texts[word_id]

    def _build_block_texts(self, block: Paths) -> list[str]:
        if self._model.lexicon:
            return super()._build_block_texts(block)
        array, bounds = concatenate_token_bytes(block, self._model.spellings)
        data = array.tobytes()
        texts = [
            data[start:stop].decode(errors="replace") for start, stop in pairwise(bounds.tolist())
        ]
        if self._model.tokens.marks_ideographs:
            return [self._join_texts([text]) for text in texts]
        return texts


class GraphResultBuilder(ResultBuilder):
    """The arguments are those of `GraphWordSegmenter`. The arcs' scores include `lm_weight`."""

    def __init__(
        self,
        tokens: Tokens,
        word_table: Mapping[int, str] | None,
        lexicon_text: str,
        lm_weight: float,
    ) -> None:
        self._segmenter = GraphWordSegmenter(tokens, word_table, lexicon_text)
        self._word_texts = tokens.texts if word_table is None else word_table
        self._join_texts = tokens.join_texts if word_table is None else " ".join
        self._lm_weight = lm_weight

    def get_word_texts(self, word_ids: np.ndarray) -> list[str]:
        return list(map(self._word_texts.__getitem__, word_ids.tolist()))

    def create_word_tracker(self, search: Any, frame_offset: int) -> GraphWordTracker:
        return GraphWordTracker(search, frame_offset, self._segmenter)

    def build_stream_hypotheses(
        self, paths: BestPaths, tracker: GraphWordTracker
    ) -> list[Hypothesis]:
        [text], [[(score, _, _)]] = self.build_best_texts(paths), paths.utterances
        hypothesis = _create_hypothesis(text, score, self._get_path_reader(paths), [None], 0)
        # These are the only fields that need the alignment, which a stream does not keep.
        hypothesis.tokens, hypothesis.words = paths.tokens.tolist(), tracker.words
        return [hypothesis]

    def _get_path_reader(self, paths: BestPaths) -> "_GraphPathReader":
        assert paths.graph_output is not None
        return _GraphPathReader(self._segmenter, paths.graph_output, self._lm_weight)


class _GraphPathReader(NamedTuple):
    segmenter: GraphWordSegmenter
    output: GraphOutput
    lm_weight: float

    def read_words(self, aligned: np.ndarray) -> list[Word]:
        return self.segmenter.segment_words(aligned, self.output.labels)[0]

    def compute_lm_score(self, _aligned: object) -> float:
        return self.output.graph_score / self.lm_weight / math.log(10)

    def compute_non_acoustic_score(self, _aligned: object) -> float:
        return self.output.graph_score


def _join_unspaced_words(words: list[str]) -> str:
    """Join `words`, with a space only between two words whose scripts use spaces."""
    separators = (
        "" if is_unspaced(left[-1]) or is_unspaced(right[0]) else " "
        for left, right in pairwise(words)
    )
    return "".join(map("".join, zip_longest(words, separators, fillvalue="")))
