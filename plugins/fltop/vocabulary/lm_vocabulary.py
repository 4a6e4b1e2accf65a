"""Matching a language model's vocabulary to the lexicon or the tokens.

With a lexicon or a token-level LM, `LmWordMap` gives the LM's name for each word or token. With a
word-level LM and no lexicon, `OpenVocabulary` spells the LM's words in the tokens' characters.
"""

import bisect
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import compress

import numpy as np

from fltop.lm import LanguageModel
from fltop.lm.callback import CallbackModel
from fltop.options import MAX_SPELLING_LENGTH
from fltop.vocabulary.lexicon import Lexicon
from fltop.vocabulary.normalization import (
    IDEOGRAPHIC,
    TextNormalizer,
    are_unspaced,
    build_punctuation_pattern,
    build_shared_normalizer,
    is_special_token,
    is_unspaced,
    map_batched,
    normalize_unicode,
    remove_special_tokens,
    sample_words,
)
from fltop.vocabulary.segmentation import NO_LETTER, Spellings, Transliterator, encode_code_points
from fltop.vocabulary.tokens import (
    SEPARATOR_NAMES,
    WORD_START,
    Tokens,
    detect_scheme,
    is_escaped_byte,
)

SPACE_LETTER = 0  # The id of the space in `OpenVocabulary.alphabet`.

_NEMO_TOKEN_OFFSET = 100  # NeMo's LMs name a token `chr(100 + id)`.
_SPECIAL_WORD_COUNT = 3  # <s>, </s> and <unk>.
_MIN_OVERLAP = 0.1  # As a fraction of a vocabulary.
_MAX_MARKED_FRACTION = 0.1  # Of the words in a word-level LM, those that look like subwords.


@dataclass
class LmWordMap:
    """Maps words or token names to the LM's names for them. The default is the identity."""

    exact: dict[str, str] = field(default_factory=dict)  # Takes precedence over `by_normalized`.
    normalize: Callable[[str], str] = str
    by_normalized: dict[str, str] = field(default_factory=dict)

    def __call__(self, words: Sequence[str]) -> Sequence[str]:
        if not (self.exact or self.by_normalized):
            return words
        pairs = zip(words, map_batched(self.normalize, words), strict=True)
        return [self.exact.get(word) or self.by_normalized.get(key, word) for word, key in pairs]


def build_lm_word_map(
    tokens: Tokens, lexicon: Lexicon | None, lm: LanguageModel | None, lm_unit: str | None
) -> LmWordMap:
    """Map the words of `lexicon`, or `tokens` if it is None, to the vocabulary of `lm`."""
    nemo_names = {
        name: chr(_NEMO_TOKEN_OFFSET + token)
        for token, name in enumerate([] if lexicon else tokens.names)
    }
    if lm_unit == "token_id":
        return LmWordMap(nemo_names)
    if lm is None or not (all_lm_words := lm.list_words()):
        return LmWordMap()
    lm_words = remove_special_tokens(all_lm_words)
    if lexicon and _is_normalized("".join(lexicon.words) + "".join(lm_words)):
        return LmWordMap()  # The common case, which is fast to detect.
    normalize = build_shared_normalizer(lexicon.words if lexicon else tokens.plain_texts, lm_words)
    keys = map_batched(normalize, lm_words)
    may_be_ids = lm_unit is None and nemo_names and set(lm_words) <= set(nemo_names.values())
    if may_be_ids and not set(keys) <= set(map(normalize, tokens.ids)):
        return LmWordMap(nemo_names)
    exact = dict(zip(all_lm_words, all_lm_words, strict=True))
    if not lexicon and tokens.separator is not None:
        name = tokens.names[tokens.separator]
        aliases = (alias for alias in (*SEPARATOR_NAMES[::-1], WORD_START) if alias in exact)
        exact.setdefault(name, next(aliases, name))
    # Among words with equal keys, the most probable is inserted last and overwrites the others.
    order = lm.score_unigrams(lm.get_word_ids(lm_words)).argsort(kind="stable").tolist()
    return LmWordMap(exact, normalize, {keys[index]: lm_words[index] for index in order})


def _is_normalized(text: str) -> bool:
    return normalize_unicode(text) == text and text in (text.upper(), text.lower())


def check_lm_overlap(
    tokens: Tokens,
    lexicon: Lexicon | None,
    is_in_lm: np.ndarray,
    lm_vocab_size: int,
    has_explicit_unit: bool,
) -> None:
    """Raise ValueError if the LM would score nearly every word or token as unknown.

    Args:
        tokens: the model's tokens.
        lexicon: the lexicon, or None for a token-level LM.
        is_in_lm: a mask over the words of `lexicon`, or over `tokens` if that is None.
        lm_vocab_size: the number of words in the LM, including <s>, </s> and <unk>.
        has_explicit_unit: whether the user set `lm_unit`, which disables the check of the unit.
    """
    words = lexicon.words if lexicon else tokens.names
    shared = remove_special_tokens(compress(words, is_in_lm.tolist()))
    word_count = len(words if lexicon else remove_special_tokens(words))
    lm_word_count = lm_vocab_size - _SPECIAL_WORD_COUNT
    if not shared or len(shared) < _MIN_OVERLAP * min(word_count, lm_word_count):
        raise ValueError(
            f"the language model contains only {len(shared)} of the {word_count:,} "
            + ("words in the lexicon" if lexicon else "tokens")
            + "; check that both are for the same language and letter case"
            + ("" if lexicon else ", and pass a lexicon with a word LM")
        )

    if has_explicit_unit:
        return
    # Single letters are words too, so an LM with the wrong unit can pass the check above.
    if lexicon and len(shared) < _MIN_OVERLAP * word_count and tokens.ids.keys() >= set(shared):
        raise ValueError("the language model is over tokens, not words, so it takes no lexicon")
    boundaries = [token for token, text in enumerate(tokens.texts) if " " in text]
    if (
        not lexicon
        and tokens.marks_words
        and not is_in_lm[boundaries].any()
        and 2 * len(shared) < lm_word_count
    ):
        raise ValueError("the language model is over words, not tokens, so it needs a lexicon")


@dataclass
class OpenVocabulary:
    """An LM's words, spelled in letters, so that any segmentation into tokens can match them."""

    texts: list[str]  # The transliterated words, sorted. A word's id is its index.
    lexicon: Lexicon  # The same words as the LM names them, spelled in letters plus a space.
    alphabet: Tokens  # The letters, which are the tokens of `lexicon`.
    token_letters: Spellings  # The letter ids of each of the model's tokens.
    is_unspaced: np.ndarray  # For each letter, whether its script has no spaces.
    transliterate: Transliterator

    def split_words(self, text: str) -> list[str]:
        return self.transliterate(text).split()

    def find_word(self, word: str) -> tuple[int, int]:
        """Return `(word_id, unmatched_length)` for a transliterated `word`.

        An unknown word has the id `len(texts)`. `unmatched_length` counts the letters after the
        longest prefix that it shares with a known word.
        """
        index = bisect.bisect_left(self.texts, word)
        neighbors = self.texts[max(index - 1, 0) : index + 1]
        if word in neighbors:
            return index, 0
        prefix_length = 0
        for neighbor in neighbors:
            while prefix_length < len(word) and neighbor.startswith(word[: prefix_length + 1]):
                prefix_length += 1
        return len(self.texts), len(word) - prefix_length


def build_open_vocabulary(
    tokens: Tokens, lm: LanguageModel, lm_unit: str | None, lm_vocabulary: Sequence[str] | None
) -> OpenVocabulary | None:
    """Return None if `lm` is over tokens. `lm_vocabulary`, if not None, replaces its word list."""
    if lm_unit not in (None, "word") or (lm_unit is None and isinstance(lm, CallbackModel)):
        return None
    words = lm.list_words() if lm_vocabulary is None else lm_vocabulary
    if words is None:
        if (
            lm_unit is None
            and not isinstance(lm, CallbackModel)
            and lm.vocab_size <= 2 * len(tokens.names) + _SPECIAL_WORD_COUNT
        ):
            return None  # An LM this small is assumed to be over tokens.
        raise ValueError("the language model does not list its words; pass them as lm_vocabulary=")
    words = remove_special_tokens(words)
    if lm_unit is None and not _is_word_level(words, tokens):
        return None
    if not (tokens.marks_words or are_unspaced(words)):
        raise ValueError(
            "the language model is over words, but no token marks where words end; "
            "pass separator= or token_scheme=, a lexicon, or lm_unit='token'"
        )
    return _spell_lm_words(words, tokens, lm)


def _is_word_level(lm_words: list[str], tokens: Tokens) -> bool:
    """Return whether `lm_words` are neither `tokens`, nor letters, nor another model's subwords."""
    sample, normalize = sample_words(lm_words), TextNormalizer()
    names = set(map(normalize, tokens.ids))
    # An ideograph is a word if the model writes it with a mark, or in bytes.
    non_token_count = sum(
        word not in names or f"{WORD_START}{word}" in names
        if tokens.marks_ideographs and IDEOGRAPHIC.fullmatch(word)
        else len(word) > 1 and word not in names
        for word in map(normalize, sample)
    )
    marked_count = max(
        tokens.scheme.count_marked(sample), detect_scheme(sample).count_marked(sample)
    )
    # Many subwords are whole words, but a subword LM would also have some with a boundary mark.
    lacks_marks = tokens.scheme.mark is not None and non_token_count > marked_count == 0
    return marked_count < _MAX_MARKED_FRACTION * len(sample) and (
        2 * non_token_count >= len(sample) or lacks_marks
    )


def _spell_lm_words(words: list[str], tokens: Tokens, lm: LanguageModel) -> OpenVocabulary:
    transliterate = Transliterator(
        tokens, build_shared_normalizer(tokens.plain_texts, words), build_punctuation_pattern(words)
    )
    # Otherwise the brackets of <s> would count as punctuation, and its "s" as a word.
    token_texts = [
        re.sub("[^ ]", NO_LETTER, text) if is_special_token(text.strip()) else letters
        for text, letters in zip(tokens.texts, transliterate.letters, strict=True)
    ]
    letters = sorted({*"".join(token_texts)} - {" "})
    word_by_text = _select_spellable_words(words, map_batched(transliterate, words), letters, lm)

    letters.insert(SPACE_LETTER, " ")
    letter_ids = {letter: index for index, letter in enumerate(letters)}
    texts = sorted(word_by_text)
    starts, spellings = _encode_letter_ids([f"{text} " for text in texts], letters)
    # A byte has no script, so it is assigned that of the majority of the words.
    bytes_are_unspaced = tokens.has_bytes and are_unspaced(words)
    return OpenVocabulary(
        texts,
        Lexicon(
            [word_by_text[text] for text in texts],
            np.arange(len(texts)),
            starts,
            spellings.astype(np.int32),
        ),
        Tokens(letters, letter_ids, blank=-1, separator=SPACE_LETTER),
        _encode_letter_ids(token_texts, letters),
        np.array(
            [
                is_unspaced(letter) or (is_escaped_byte(letter) and bytes_are_unspaced)
                for letter in letters
            ]
        ),
        transliterate,
    )


def _select_spellable_words(
    words: list[str], texts: list[str], letters: list[str], lm: LanguageModel
) -> dict[str, str]:
    """Map each of `texts` that consists of `letters` to its most probable word in `words`."""
    spellable = re.compile(f"[{re.escape(''.join(letters))}]{{1,{MAX_SPELLING_LENGTH}}}")
    word_by_text = {
        text: word for text, word in zip(texts, words, strict=True) if spellable.fullmatch(text)
    }
    if not word_by_text or len(word_by_text) < _MIN_OVERLAP * len(words):
        raise ValueError(
            f"the tokens can spell only {len(word_by_text):,} of the language model's "
            f"{len(words):,} words; check that both are for the same language"
        )
    pairs = zip(texts, words, strict=True)
    if collisions := [(text, word) for text, word in pairs if word_by_text.get(text, word) != word]:
        collisions += [(text, word_by_text[text]) for text, _ in collisions]
        word_ids = lm.get_word_ids([*(word for _, word in collisions), "<unk>"])[:-1]
        order = lm.score_unigrams(word_ids).argsort().tolist()
        word_by_text.update(collisions[index] for index in order)
    return word_by_text


def _encode_letter_ids(texts: list[str], letters: list[str]) -> Spellings:
    letter_code_points = encode_code_points(letters).symbols
    starts, code_points = encode_code_points(texts)
    id_by_code_point = np.zeros(letter_code_points.max() + 1, np.int64)
    id_by_code_point[letter_code_points] = np.arange(len(letter_code_points))
    return Spellings(starts, id_by_code_point[code_points])
