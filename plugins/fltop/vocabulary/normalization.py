"""Text normalization, which defines word equality for LMs, lexicons, hotwords and scoring."""

import unicodedata
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import regex

# Chinese characters and kana, including the length, voicing and iteration marks.
_IDEOGRAPHIC = r"\p{Han}\p{Block=Hiragana}[\p{L}&&[\p{scx=Han}\p{scx=Hira}\p{scx=Kana}]]"
IDEOGRAPHIC = regex.compile(f"[{_IDEOGRAPHIC}]", regex.V1)
# Scripts without spaces between words. Line-break class SA covers Thai, Lao, Khmer and Myanmar.
UNSPACED = regex.compile(rf"[{_IDEOGRAPHIC}\p{{Line_Break=SA}}\p{{Tibetan}}]", regex.V1)

# Delimiters of clauses and quotations. Other symbols, such as & or -, can occur inside a word.
_CLAUSE_MARKS = r"[[\p{Terminal_Punctuation}\p{Quotation_Mark}\p{Pd}¿¡]--['\p{Hyphen}]]"
PUNCTUATION = regex.compile(rf"[{_CLAUSE_MARKS}\p{{Ps}}\p{{Pe}}]", regex.V1)  # Adds brackets.

_APOSTROPHE = regex.compile("[\u2018\u2019\u02bb\u02bc\xb4]")
# Soft hyphens, direction marks etc. Joiners are excluded because Persian spelling uses them.
_IGNORABLE = regex.compile(r"[\p{Default_Ignorable_Code_Point}--\p{Join_Control}]", regex.V1)
_DOTLESS_I, _DOTTED_I = "\u0131", "\u0130"
_MIN_TURKIC_FRACTION = 0.01  # These two are at least 5% of the letters in Turkish text.
_SPECIAL_TOKEN_PREFIXES = "<[\N{DOUBLE QUESTION MARK}"
_SAMPLE_SIZE = 2000
_MAX_WORDS_IN_MESSAGE = 10


@dataclass(frozen=True)
class TextNormalizer:
    """Maps texts that differ only in Unicode form, apostrophe or letter case to the same string."""

    ignores_case: bool = True
    is_turkic: bool = False  # If true, the lower case of I is the dotless i.
    uses_casefold: bool = True  # If true, ß equals ss, and the final sigma equals the medial one.

    def __call__(self, text: str) -> str:
        text = normalize_unicode(text)
        if not self.ignores_case:
            return text
        if text.isascii() and not self.is_turkic:
            return text.lower()
        text = text.replace(_DOTTED_I, "i").replace("I", _DOTLESS_I if self.is_turkic else "i")
        return unicodedata.normalize("NFC", text.casefold() if self.uses_casefold else text.lower())

    def apply_case(self, word: str, case: Callable[[str], str]) -> str:
        """Apply `case`, a result of `detect_case`, to `word` by the rules of the language."""
        if self.is_turkic and case is str.upper:
            word = word.replace("i", _DOTTED_I)
        lowercase = TextNormalizer(is_turkic=self.is_turkic, uses_casefold=False)
        return lowercase(word) if case is str.lower else case(word)


def build_shared_normalizer(target: Sequence[str], source: Sequence[str]) -> TextNormalizer:
    """Return a normalizer for looking up `source` words in `target`.

    It preserves only the distinctions that both lists make. `source` determines the language.
    """
    texts = [_join_words(words) for words in (target, source)]
    shared_letters = set() if any(map(str.isascii, texts)) else set(texts[0]) & set(texts[1])
    return TextNormalizer(
        ignores_case=any(_detect_text_case(text) is not str for text in texts),
        is_turkic=is_turkic(texts[1]),
        uses_casefold=all(letter.lower() == letter.casefold() for letter in shared_letters),
    )


def build_target_normalizer(target: Sequence[str], source: Sequence[str]) -> TextNormalizer:
    """Like `build_shared_normalizer`, but case-sensitive whenever `target` has mixed case."""
    return replace(
        build_shared_normalizer(target, source), ignores_case=detect_case(target) is not str
    )


def normalize_words(*texts: str) -> list[list[str]]:
    """Split each of `texts`, which share a language, into normalized words."""
    normalize = TextNormalizer(is_turkic=is_turkic(normalize_unicode("".join(texts))))
    return [normalize(text).split() for text in texts]


def normalize_unicode(text: str) -> str:
    """Return `text` in NFKC, with ASCII apostrophes and hyphens and no ignorable characters."""
    if text.isascii():
        return text
    text = unicodedata.normalize("NFKC", _IGNORABLE.sub("", _APOSTROPHE.sub("'", text)))
    return text.replace("\N{HYPHEN}", "-")


def build_punctuation_pattern(words: Sequence[str]) -> regex.Pattern[str]:
    """Match the word delimiters: clause marks, and any symbol that occurs in none of `words`."""
    characters = {"'", *_join_words(words)}
    word_symbols = "".join(f"\\U{ord(char):08x}" for char in characters if not char.isalpha())
    return regex.compile(rf"[{_CLAUSE_MARKS}[[\p{{P}}\p{{S}}]--[{word_symbols}]]]", regex.V1)


def map_batched(transform: Callable[[str], str], words: Sequence[str]) -> list[str]:
    """Apply `transform` to all `words` in one call, which is several times faster than `map`."""
    results = transform("\n".join(words)).split("\n")
    return results if len(results) == len(words) else list(map(transform, words))


def is_turkic(text: str) -> bool:
    return text.count(_DOTLESS_I) + text.count(_DOTTED_I) > _MIN_TURKIC_FRACTION * len(text)


def is_special_token(name: str) -> bool:
    """Return whether the token or word `name` has the form of <s>, [UNK] or ⁇."""
    return name[:1] + name[-1:] in ("<>", "[]") or name == "\N{DOUBLE QUESTION MARK}"


def remove_special_tokens(words: Iterable[str]) -> list[str]:
    # The prefix test avoids a function call for nearly every word.
    return [
        word
        for word in words
        if word[:1] not in _SPECIAL_TOKEN_PREFIXES or not is_special_token(word)
    ]


def is_unspaced(character: str) -> bool:
    return not character.isascii() and UNSPACED.match(character) is not None


def are_unspaced(words: Sequence[str]) -> bool:
    """Return whether the majority of `words` end in a character of an unspaced script."""
    sample = sample_words(words)
    return 2 * sum(is_unspaced(word[-1:]) for word in sample) > len(sample)


def sample_words(words: Sequence[str]) -> Sequence[str]:
    return words[:: len(words) // _SAMPLE_SIZE + 1]


def format_word_list(words: Sequence[str]) -> str:
    omitted_count = len(words) - _MAX_WORDS_IN_MESSAGE
    suffix = f" and {omitted_count:,} more" if omitted_count > 0 else ""
    return ", ".join(map(repr, words[:_MAX_WORDS_IN_MESSAGE])) + suffix


def detect_case(words: Iterable[str]) -> Callable[[str], str]:
    """Return `str.lower` or `str.upper` if all `words` have that case, otherwise `str`."""
    return _detect_text_case(_join_words(words))


def _join_words(words: Iterable[str]) -> str:
    return normalize_unicode("".join(remove_special_tokens(words)))


def _detect_text_case(text: str) -> Callable[[str], str]:
    text = text.replace("ß", "")  # It also occurs in upper-case text.
    return str.lower if text == text.lower() else str.upper if text == text.upper() else str
