"""The lexicon: the words that a search may output, and their spellings in tokens."""

from itertools import compress
from typing import NamedTuple

import numpy as np

from fltop.options import MAX_SPELLING_LENGTH
from fltop.runtime.validation import logger
from fltop.vocabulary.normalization import (
    are_unspaced,
    build_target_normalizer,
    detect_case,
    format_word_list,
    map_batched,
)
from fltop.vocabulary.segmentation import Transliterator, segment_texts
from fltop.vocabulary.tokens import SEPARATOR_NAMES, WORD_START, Tokens

_MAX_SEGMENTATIONS = 8  # For each text that `spell_words` spells.
_MAX_UNMARKED_SEGMENTATIONS = 2  # Fewer, as they are rarely usable but enlarge the trie.
_MIN_TOKEN_COVERAGE = 0.9  # The fraction of tokens that a token lexicon without spaces must list.


class Lexicon(NamedTuple):
    """Spelling `s` is `tokens[starts[s] : starts[s + 1]]`, and spells `words[word_ids[s]]`."""

    words: list[str]
    word_ids: np.ndarray
    starts: np.ndarray
    tokens: np.ndarray
    has_unmarked_spellings: bool = False  # If so, words begin only by `Tokens.may_begin_word`.


def build_token_lexicon(tokens: Tokens) -> Lexicon:
    """Return the lexicon of a lexicon-free search: each token is a word with the token's id."""
    ids = np.delete(np.arange(len(tokens.names)), tokens.blank)
    return Lexicon(tokens.names, ids, np.arange(len(ids) + 1), ids.astype(np.int32))


def is_token_lexicon(lexicon: Lexicon, tokens: Tokens) -> bool:
    """Return whether `lexicon` merely lists `tokens`, as PyLaia's does for a character LM."""
    if len(lexicon.tokens) != len(lexicon.word_ids):
        return False
    ids, spellings = {WORD_START: tokens.separator} | tokens.ids, lexicon.tokens.tolist()
    if [ids.get(lexicon.words[word]) for word in lexicon.word_ids.tolist()] != spellings:
        return False
    return any(" " in tokens.texts[token] for token in spellings) or (
        len(spellings) > _MIN_TOKEN_COVERAGE * len(tokens.names) and are_unspaced(lexicon.words)
    )


def spell_words(entries: list[tuple[str, str]], tokens: Tokens) -> Lexicon:
    """Build a lexicon from (word, text) `entries`, by segmenting each text into `tokens`."""
    normalizer = build_target_normalizer(tokens.plain_texts, [text for _, text in entries])
    transliterator = Transliterator(tokens, normalizer)
    if not normalizer.ignores_case:
        entries = _add_case_variants(entries)
    texts = map_batched(transliterator, [text for _, text in entries])
    pairs = [
        (word, text)
        for (word, _), text in zip(entries, texts, strict=True)
        if 0 < len(text) < MAX_SPELLING_LENGTH
    ]
    marked = [(word, form) for word, text in pairs for form in tokens.add_word_boundary(text)]
    unmarked = [(word, text) for word, text in pairs if tokens.may_omit_mark(text)]
    ids: dict[str, int] = {}
    word_ids, lengths, spellings = [], [np.zeros(1, np.int64)], []
    for forms, nbest in (marked, _MAX_SEGMENTATIONS), (unmarked, _MAX_UNMARKED_SEGMENTATIONS):
        result = segment_texts([form for _, form in forms], transliterator.token_ids, nbest)
        word_ids += [ids.setdefault(forms[i][0], len(ids)) for i in result.text_indices.tolist()]
        lengths.append(np.diff(result.starts))
        spellings.append(result.tokens)
    missing = [word for word in dict(entries) if word not in ids]
    if not ids or len(missing) > len(ids):
        raise ValueError(
            f"the tokens cannot spell most of the lexicon: {format_word_list(missing)}"
        )
    if missing:
        logger.warning("skipped words that the tokens cannot spell: %s", format_word_list(missing))
    starts = np.concatenate(lengths).cumsum()
    return Lexicon(list(ids), np.array(word_ids), starts, np.concatenate(spellings), bool(unmarked))


def _add_case_variants(entries: list[tuple[str, str]]) -> list[tuple[str, str]]:
    # A cased model capitalizes the first word of a sentence, and rarely outputs all upper case.
    cases = [str, lambda text: text[:1].upper() + text[1:]]
    if detect_case([text for _, text in entries]) is str.upper:
        cases = [str, str.capitalize, str.lower]
    return list(dict.fromkeys((word, case(text)) for word, text in entries for case in cases))


def assign_word_ids(words: list[str]) -> tuple[list[str], np.ndarray]:
    """Return the distinct `words` in order of appearance, and each word's index among them."""
    # Sorting the hashes finds the few possible duplicates much faster than a dict of all words.
    hashes = np.fromiter(map(hash, words), np.int64, len(words))
    sorted_hashes = np.sort(hashes)
    duplicates = sorted_hashes[1:][sorted_hashes[1:] == sorted_hashes[:-1]]
    first_indices = np.arange(len(words), dtype=np.int32)
    if not len(duplicates):
        return words, first_indices
    seen: dict[str, int] = {}
    indices = np.flatnonzero(
        duplicates.take(duplicates.searchsorted(hashes), mode="clip") == hashes
    )
    first_indices[indices] = [seen.setdefault(words[index], index) for index in indices.tolist()]
    is_first = first_indices == np.arange(len(words))
    return list(compress(words, is_first.tolist())), (is_first.cumsum() - 1)[first_indices]


def remove_separator_words(lexicon: Lexicon, separator: int) -> Lexicon:
    """Remove words such as PyLaia's <space>, which name `separator` and are no transcript text."""
    separator_words = [
        word
        for word in lexicon.word_ids[_mask_single_token_spellings(lexicon, separator)].tolist()
        if lexicon.words[word] in (*SEPARATOR_NAMES, WORD_START)
    ]
    if not separator_words:
        return lexicon
    logger.warning(
        "the lexicon's word %r is the separator and is skipped; "
        "its other entries count as whole words, each followed by a space",
        lexicon.words[separator_words[0]],
    )
    lengths, is_kept = np.diff(lexicon.starts), ~np.isin(lexicon.word_ids, separator_words)
    kept_words, word_ids = np.unique(lexicon.word_ids[is_kept], return_inverse=True)
    return Lexicon(
        [lexicon.words[word] for word in kept_words.tolist()],
        word_ids,
        np.append(0, lengths[is_kept].cumsum()),
        lexicon.tokens[is_kept.repeat(lengths)],
    )


def lacks_separators(lexicon: Lexicon, separator: int) -> bool:
    """Return whether the script has spaces, but no spelling combines `separator` with a token."""
    separator_count = np.count_nonzero(lexicon.tokens == separator)
    are_all_standalone = separator_count == _mask_single_token_spellings(lexicon, separator).sum()
    return are_all_standalone and not are_unspaced(lexicon.words)


def append_missing_separators(lexicon: Lexicon, separator: int) -> Lexicon:
    needs_separator = lexicon.tokens[lexicon.starts[1:] - 1] != separator
    return lexicon._replace(
        starts=lexicon.starts + np.append(0, needs_separator.cumsum()),
        tokens=np.insert(lexicon.tokens, lexicon.starts[1:][needs_separator], separator),
    )


def _mask_single_token_spellings(lexicon: Lexicon, token: int) -> np.ndarray:
    return (np.diff(lexicon.starts) == 1) & (lexicon.tokens[lexicon.starts[:-1]] == token)
