"""The subset of kenlm that pyctcdecode's users need. `fltop run` uses it if kenlm is absent."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fltop.files.text import FilePath
from fltop.lm import load_ngrams
from fltop.lm.tables import UNKNOWN_ID


class Model:
    """An n-gram model. Several decoders may share it.

    Args:
        path: an ARPA file or a KenLM binary.

    Example:
        Model("lm.arpa").score("the cat sat")
    """

    def __init__(self, path: FilePath | bytes) -> None:
        absolute_path = Path(os.fsdecode(path)).absolute()
        self.ngrams = load_ngrams(absolute_path)
        self.order, self.path = self.ngrams.order, os.fsencode(absolute_path)

    def __contains__(self, word: str) -> bool:
        return bool(self.ngrams.get_word_ids([word])[0] != UNKNOWN_ID)

    def score(self, sentence: str, bos: bool = True, eos: bool = True) -> float:
        """Return the log10 probability of `sentence`, given <s> if `bos`, with </s> if `eos`."""
        words = ["<s>"] * bos + sentence.split() + ["</s>"] * eos
        return float(self.score_words(words)[bos:].sum())

    def perplexity(self, sentence: str) -> float:
        """Return the perplexity of `sentence`, including </s>."""
        return 10 ** (-self.score(sentence) / (len(sentence.split()) + 1))

    def score_words(self, words: Sequence[str]) -> np.ndarray:
        """Return the log10 probability of each of `words`, given its predecessors."""
        return self.ngrams.score_words(self.ngrams.get_word_ids(words))


LanguageModel = Model  # kenlm's older name.
