"""Normalizing a language model's training text to match an acoustic model's output."""

import numpy as np

from fltop.lm.training import SPECIAL_WORDS, Corpus
from fltop.runtime.validation import logger
from fltop.vocabulary.normalization import (
    IDEOGRAPHIC,
    build_punctuation_pattern,
    build_target_normalizer,
    detect_case,
    format_word_list,
    is_special_token,
)
from fltop.vocabulary.segmentation import Transliterator
from fltop.vocabulary.tokens import Tokens, decode_escaped_bytes

_UNKNOWN_WORD = SPECIAL_WORDS[0]
_WORD_INTERNAL_PUNCTUATION = "'-"  # At either end of a word, these are quotes and dashes.


def transliterate_corpus(corpus: Corpus, tokens: Tokens) -> Corpus:
    """Rewrite `corpus` in the characters and letter case of `tokens`, without punctuation.

    An unspellable word becomes <unk>. Deleting it would create a false n-gram of its neighbors.
    """
    texts, case = tokens.plain_texts, detect_case(tokens.plain_texts)
    normalizer = build_target_normalizer(texts, corpus.words)
    transliterator = Transliterator(tokens, normalizer, build_punctuation_pattern(texts))
    corpus = corpus.replace_words([_split_words(word, transliterator) for word in corpus.words])
    unspellable = transliterator.find_unspellable_words(corpus.words[len(SPECIAL_WORDS) :])
    _report_unspellable_words(corpus, unspellable)
    return corpus.replace_words(
        [
            [_UNKNOWN_WORD]
            if word in unspellable
            else [normalizer.apply_case(decode_escaped_bytes(word), case)]
            for word in corpus.words
        ]
    )


def _split_words(field: str, transliterator: Transliterator) -> list[str]:
    if is_special_token(field):  # Such as [noise].
        return [_UNKNOWN_WORD]
    # Chinese and Japanese have no spaces, so each character counts as a word.
    words = transliterator(IDEOGRAPHIC.sub(r" \g<0> ", transliterator.normalizer(field))).split()
    return [stripped for word in words if (stripped := word.strip(_WORD_INTERNAL_PUNCTUATION))]


def _report_unspellable_words(corpus: Corpus, unspellable: set[str]) -> None:
    counts = np.bincount(corpus.ids, minlength=len(corpus.words))
    total_count = counts[len(SPECIAL_WORDS) :].sum()
    lost_counts = counts * [word in unspellable for word in corpus.words]
    by_frequency = np.argsort(-lost_counts)[: np.count_nonzero(lost_counts)]
    examples = format_word_list([corpus.words[index] for index in by_frequency])
    if 2 * lost_counts.sum() > total_count:
        raise ValueError(f"the tokens cannot spell most of the text: {examples}")
    if examples:
        logger.warning(
            "left out %.1f%% of the words, which the tokens cannot spell: %s",
            100 * (lost_counts.sum() / total_count),
            examples,
        )
