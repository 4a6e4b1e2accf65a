"""A dev set's references as a model's tokens can write them, and the errors against those."""

from collections import Counter
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import groupby

import numpy as np
import regex

from fltop.evaluation.wer import GAP, align_words, separate_unspaced_characters
from fltop.runtime.validation import logger
from fltop.vocabulary.normalization import (
    TextNormalizer,
    are_unspaced,
    format_word_list,
    is_special_token,
    is_turkic,
    normalize_unicode,
)
from fltop.vocabulary.segmentation import Transliterator
from fltop.vocabulary.tokens import Tokens, decode_escaped_bytes

_WORD_INTERNAL_PUNCTUATION = "'-"  # At either end of a word, these are quotes and dashes.


class References:
    """Counts word errors, ignoring letter case. In an unspaced script, a character is a word.

    Args:
        texts: the reference transcripts.
        tokens: the model's tokens. If given, punctuation and accents that they lack are removed.
            A word that they still cannot spell, such as 1984, matches any run of errors.
        lexicon_words: words that can be output even if `tokens` cannot spell them.

    Attributes:
        word_counts: the number of scored words in each reference.
        metric: "CER" for an unspaced script, otherwise "WER".
    """

    def __init__(
        self, texts: Sequence[str], tokens: Tokens | None = None, lexicon_words: Iterable[str] = ()
    ) -> None:
        all_text = normalize_unicode(" ".join(texts))
        self.metric = "CER" if are_unspaced(all_text.split()) else "WER"
        self._normalizer = TextNormalizer(is_turkic=is_turkic(all_text))
        self._transliterator = tokens and Transliterator(
            tokens, self._normalizer, _build_missing_punctuation_pattern(tokens)
        )
        self._words = list(map(self._split_words, texts))
        self._wildcards = self._find_wildcards(lexicon_words)
        self.word_counts = np.array(
            [sum(word not in self._wildcards for word in words) for words in self._words], int
        )
        if not self.word_counts.any():
            raise ValueError("the references contain no words, so the WER is undefined")
        # Most transcripts are the same in many trials.
        self._count_cached_errors = cache(self._count_utterance_errors)

    def count_errors(self, hypotheses: Sequence[str]) -> np.ndarray:
        """Return the number of errors in each of `hypotheses`, which pair with the references."""
        return np.array([self._count_cached_errors(*pair) for pair in enumerate(hypotheses)])

    def _count_utterance_errors(self, index: int, hypothesis: str) -> int:
        alignment = align_words(self._words[index], self._split_words(hypothesis))
        error_runs = (
            [word for word, _ in run]
            for is_match, run in groupby(alignment, key=lambda pair: pair[0] == pair[1])
            if not is_match
        )
        # A wildcard absorbs insertions. The other reference words in its run remain errors.
        return sum(
            len(run)
            if self._wildcards.isdisjoint(run)
            else sum(word != GAP and word not in self._wildcards for word in run)
            for run in error_runs
        )

    def _split_words(self, text: str) -> list[str]:
        if not self._transliterator:
            return separate_unspaced_characters(self._normalizer(text)).split()
        text = " ".join(
            field if is_special_token(field) else decode_escaped_bytes(self._transliterator(field))
            for field in text.split()
        )
        fields = separate_unspaced_characters(self._normalizer(text)).split()
        return [word for field in fields if (word := field.strip(_WORD_INTERNAL_PUNCTUATION))]

    def _find_wildcards(self, lexicon_words: Iterable[str]) -> set[str]:
        """Return the reference words that the decoder cannot output, and log them."""
        if not (transliterator := self._transliterator):
            return set()
        counts = Counter(word for words in self._words for word in words)
        unspellable = transliterator.find_unspellable_words(list(map(transliterator, counts)))
        wildcards = {
            word for word in counts if transliterator(word) in unspellable or is_special_token(word)
        }
        if wildcards:
            wildcards -= set(self._split_words(" ".join(lexicon_words)))
        wildcard_count = sum(map(counts.__getitem__, wildcards))
        if 2 * wildcard_count > counts.total():
            return set()  # The tokens do not match the text, which the WER should show.
        if wildcards:
            logger.warning(
                "%.1f%% of the reference words are not scored, as the tokens cannot spell them: %s",
                100 * wildcard_count / counts.total(),
                format_word_list([word for word, _ in counts.most_common() if word in wildcards]),
            )
        return wildcards


def _build_missing_punctuation_pattern(tokens: Tokens) -> regex.Pattern[str]:
    """Match the punctuation that no token contains. `Transliterator` handles the apostrophe."""
    characters = {"'", *normalize_unicode("".join(tokens.plain_texts))}
    kept = "".join(f"\\U{ord(char):08x}" for char in characters if not char.isalnum())
    return regex.compile(rf"[\p{{P}}--[{kept}]]", regex.V1)
