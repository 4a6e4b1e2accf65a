"""pyctcdecode's language models: n-grams with their weights. Scores are natural logarithms."""

import os
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from fltop.files.text import FilePath
from fltop.lm.pretrained import (
    UNIGRAMS_FILE,
    UNK_OFFSET_SCALE,
    WEIGHTS_FILE,
    StoredLm,
    Weights,
    find_lm_file,
    read_stored_lm,
    select_known_words,
    write_stored_lm,
)
from fltop.pyctcdecode.alphabet import logger as logger
from fltop.pyctcdecode.constants import (
    AVG_TOKEN_LEN,
    DEFAULT_ALPHA,
    DEFAULT_BETA,
    DEFAULT_HOTWORD_WEIGHT,
    DEFAULT_SCORE_LM_BOUNDARY,
    DEFAULT_UNK_LOGP_OFFSET,
    LOG_BASE_CHANGE_FACTOR,
)
from fltop.pyctcdecode.kenlm import Model


class AbstractLanguageModel(ABC):
    """The base class of a custom model, which the search calls for each word.

    A subclass sets `unigrams` to its vocabulary. Other words are passed to it as "<unk>".
    `order` is the length of its n-grams. Its states must be hashable.

    Example:
        class Flat(AbstractLanguageModel):
            order, unigrams = 1, ["yes", "no"]
            def get_start_state(self): return None
            def score(self, prev_state, word, is_last_word=False): return -1.0, None
    """

    order: int = 1
    unigrams: Sequence[str] = ()

    @abstractmethod
    def get_start_state(self) -> Hashable:
        """Return the state before the first word."""

    @abstractmethod
    def score(self, prev_state: Any, word: str, is_last_word: bool = False) -> tuple[float, Any]:
        """Return the weighted score of `word` after `prev_state`, and the next state.

        If `is_last_word`, the score includes the end of the sentence.
        """

    def score_partial_token(self, partial_token: str) -> float:
        """Return pyctcdecode's score of an incomplete word. The search does not call this."""
        return 0.0

    def reset_params(self, **params: Any) -> None:  # noqa: B027
        """Change the weights, if the model has any."""

    def save_to_dir(self, filepath: FilePath) -> None:
        """Raise `NotImplementedError`: only a `LanguageModel` can be saved."""
        raise NotImplementedError(f"a {type(self).__name__} cannot be saved")

    @classmethod
    def load_from_dir(cls, filepath: FilePath) -> "AbstractLanguageModel":
        """Raise `NotImplementedError`: only a `LanguageModel` can be loaded."""
        raise NotImplementedError(f"a {cls.__name__} cannot be loaded")

    @property
    def weights(self) -> Hashable:
        """A cache key: a decoder rebuilds its search model when this changes."""
        return None

    def score_unigrams(self, words: Sequence[str]) -> np.ndarray:
        """Return the context-free score of each of `words`, for the LM look-ahead."""
        start = self.get_start_state()
        return np.array([self.score(start, word)[0] for word in words])


class LanguageModel(AbstractLanguageModel):
    """An n-gram model of words, with its weights.

    Args:
        kenlm_model: a `kenlm.Model`, or the path of an ARPA file or a KenLM binary.
        unigrams: the in-vocabulary words. The default is the model's whole vocabulary.
        alpha: multiplies the natural logarithm of each word's probability.
        beta: is added for each word.
        unk_score_offset: lower values yield fewer unknown words.
        score_boundary: whether the logits are a whole sentence, whose start and end are scored.

    Example:
        decoder = BeamSearchDecoderCTC(alphabet, LanguageModel("lm.arpa", alpha=0.7))
    """

    JSON_ATTRS = Weights._fields

    def __init__(
        self,
        kenlm_model: Any,
        unigrams: Collection[str] | None = None,
        alpha: float = DEFAULT_ALPHA,
        beta: float = DEFAULT_BETA,
        unk_score_offset: float = DEFAULT_UNK_LOGP_OFFSET,
        score_boundary: bool = DEFAULT_SCORE_LM_BOUNDARY,
    ) -> None:
        if not isinstance(kenlm_model, Model):
            kenlm_model = Model(getattr(kenlm_model, "path", kenlm_model))
        self._kenlm_model: Model = kenlm_model
        self.ngrams, self.order = kenlm_model.ngrams, kenlm_model.order
        self._unigrams = select_known_words(self.ngrams, () if unigrams is None else unigrams)
        self.alpha, self.beta = alpha, beta
        self.unk_score_offset, self.score_boundary = unk_score_offset, score_boundary

    @property
    def weights(self) -> Weights:
        return Weights(self.alpha, self.beta, self.unk_score_offset, self.score_boundary)

    @property
    def serializable_attrs(self) -> dict[str, Any]:
        return self.weights._asdict()

    @property
    def unigrams(self) -> Sequence[str]:  # type: ignore[override]
        # In pyctcdecode, a word of the model that is not a unigram differs only by the offset.
        return (
            self._unigrams if self.unk_score_offset else self.ngrams.list_words() or self._unigrams
        )

    @cached_property
    def _unigram_set(self) -> set[str]:
        return set(self._unigrams) - {"<unk>"}

    @cached_property
    def _sorted_unigrams(self) -> list[str]:
        return sorted(self._unigram_set)

    def reset_params(self, **params: Any) -> None:
        """Set any of `alpha`, `beta`, `unk_score_offset` and `score_boundary` that is not None."""
        for name in self.JSON_ATTRS:
            if params.get(name) is not None:
                setattr(self, name, params[name])

    def get_start_state(self) -> tuple[str, ...]:
        """Return the state before the first word. A state is a tuple of the most recent words."""
        return ("<s>",) if self.score_boundary else ()

    def score(
        self, prev_state: tuple[str, ...], word: str, is_last_word: bool = False
    ) -> tuple[float, tuple[str, ...]]:
        words, end = (*prev_state, word), ["</s>"] * (is_last_word and self.score_boundary)
        log10_score = self._kenlm_model.score_words([*words, *end])[len(prev_state) :].sum()
        return float(
            self._apply_weights(log10_score, word not in self._unigram_set)
        ), truncate_history(words, self)

    def score_partial_token(self, partial_token: str) -> float:
        index = bisect_left(self._sorted_unigrams, partial_token)
        if any(word.startswith(partial_token) for word in self._sorted_unigrams[index : index + 1]):
            return 0.0
        return self.unk_score_offset * max(len(partial_token) / AVG_TOKEN_LEN, 1)

    def score_unigrams(self, words: Sequence[str]) -> np.ndarray:
        is_unknown = np.array([word not in self._unigram_set for word in words])
        return self._apply_weights(
            self.ngrams.score_unigrams(self.ngrams.get_word_ids(words)), is_unknown
        )

    def _apply_weights(self, log10_score: Any, is_unknown: Any) -> Any:
        offset = UNK_OFFSET_SCALE * self.unk_score_offset * is_unknown
        return self.alpha * LOG_BASE_CHANGE_FACTOR * (log10_score + offset) + self.beta

    def save_to_dir(self, filepath: FilePath, unigram_encoding: str | None = None) -> None:
        """Write the n-gram file, the unigrams and the weights to the directory `filepath`."""
        stored = StoredLm(Path(os.fsdecode(self._kenlm_model.path)), self._unigrams, self.weights)
        write_stored_lm(Path(filepath), stored, unigram_encoding)

    @classmethod
    def load_from_dir(
        cls, filepath: FilePath, unigram_encoding: str | None = None
    ) -> "LanguageModel":
        """Load the directory `filepath`, written by fltop's or pyctcdecode's `save_to_dir`."""
        path, unigrams, weights = read_stored_lm(Path(filepath), unigram_encoding)
        return cls(path, unigrams, *weights)

    @staticmethod
    def parse_directory_contents(filepath: FilePath) -> dict[str, str]:
        """Return the paths of the three files in the directory `filepath`."""
        directory = Path(filepath)
        if not (directory / WEIGHTS_FILE).exists():
            raise ValueError(f"{directory} lacks {WEIGHTS_FILE}")
        files = {"json_attrs": directory / WEIGHTS_FILE, "unigrams": directory / UNIGRAMS_FILE}
        return {
            key: str(path) for key, path in (files | {"kenlm": find_lm_file(directory)}).items()
        }


class MultiLanguageModel(AbstractLanguageModel):
    """The mean of the scores of several models.

    Args:
        language_models: two or more.

    Example:
        mean_lm = MultiLanguageModel([LanguageModel("general.arpa"), LanguageModel("medical.arpa")])
    """

    def __init__(self, language_models: Sequence[AbstractLanguageModel]) -> None:
        if len(language_models) < 2:
            raise ValueError(f"expected at least two language models, got {len(language_models)}")
        self._models = list(language_models)
        self.order = max(model.order for model in self._models)
        self.unigrams = sorted({word for model in self._models for word in model.unigrams})

    @property
    def weights(self) -> Hashable:
        return tuple(model.weights for model in self._models)

    @property
    def alpha(self) -> float:
        return fmean(getattr(model, "alpha", DEFAULT_ALPHA) for model in self._models)

    def get_start_state(self) -> tuple[Hashable, ...]:
        return tuple(model.get_start_state() for model in self._models)

    def score(self, prev_state: Any, word: str, is_last_word: bool = False) -> tuple[float, Any]:
        pairs = zip(self._models, prev_state, strict=True)
        results = [model.score(state, word, is_last_word) for model, state in pairs]
        return fmean(score for score, _ in results), tuple(state for _, state in results)

    def score_partial_token(self, partial_token: str) -> float:
        return fmean(model.score_partial_token(partial_token) for model in self._models)

    def score_unigrams(self, words: Sequence[str]) -> np.ndarray:
        return np.mean([model.score_unigrams(words) for model in self._models], axis=0)


@dataclass(unsafe_hash=True)
class HotwordScorer:
    """Words to boost, and the score that each occurrence adds.

    Args:
        match_ptn: ignored.
        char_trie: the words, in any iterable.
        weight: the score of one occurrence, in nats.

    Example:
        scorer = HotwordScorer.build_scorer(["Ada Lovelace"], weight=8)
    """

    words: tuple[str, ...]
    weight: float

    def __init__(
        self, match_ptn: object, char_trie: Iterable[str], weight: float = DEFAULT_HOTWORD_WEIGHT
    ) -> None:
        self.words, self.weight = tuple(char_trie), weight

    def __contains__(self, item: str) -> bool:
        return any(word.startswith(item) for word in self.words)

    def score(self, text: str) -> float:
        """Return the total weight of the hotwords in `text`."""
        return self.weight * sum(word in self.words for word in text.split())

    def score_partial_token(self, token: str) -> float:
        """Return the weight times the fraction that `token` spells of its shortest hotword."""
        lengths = [len(word) for word in self.words if word.startswith(token)]
        return self.weight * len(token) / min(lengths) if lengths else 0.0

    @classmethod
    def build_scorer(
        cls, hotwords: Iterable[str] | None = None, weight: float = DEFAULT_HOTWORD_WEIGHT
    ) -> "HotwordScorer":
        """Split `hotwords` into words: as in pyctcdecode, each adds `weight` independently."""
        phrases = () if hotwords is None else [hotwords] if isinstance(hotwords, str) else hotwords
        return cls(None, " ".join(phrases).split(), weight)


def load_unigram_set_from_arpa(arpa_path: FilePath) -> set[str]:
    """Return the words of the LM at `arpa_path`, including <s>, </s> and <unk>."""
    return {*(Model(arpa_path).ngrams.list_words() or ()), "<s>", "</s>", "<unk>"}


def truncate_history(words: Sequence[str], lm: AbstractLanguageModel | None) -> tuple[str, ...]:
    """Return the last `lm.order - 1` of `words`, but at least one."""
    return tuple(words[-max(lm.order - 1 if lm else 1, 1) :])
