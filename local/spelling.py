"""Spelling words in a model's tokens."""

from collections.abc import Callable
from pathlib import Path

from fltop.vocabulary.tokens import Tokens

RESERVED_WORDS = {"<eps>", "<unk>", "#0", "<s>", "</s>"}

Encode = Callable[[list[str]], list[list[str]]]  # Maps words to their word pieces.


def load_sentencepiece_encoder(path: Path) -> Encode:
    import sentencepiece

    model = sentencepiece.SentencePieceProcessor(model_file=str(path))
    return lambda words: model.encode(words, out_type=str)


def spell_words(
    words: list[str], encode: Encode | None, tokens: Tokens
) -> dict[str, list[list[str]]]:
    """Map each of `words` to a list of one spelling, and omit those that `tokens` cannot spell.

    A word is tried as written, then in lower case, then in upper case.
    """
    case_variants = [words, [word.lower() for word in words], [word.upper() for word in words]]
    if encode:
        encodings = [encode(variant) for variant in case_variants]
    elif tokens.separator is not None:
        encodings = [
            [[*word, tokens.names[tokens.separator]] for word in variant]
            for variant in case_variants
        ]
    elif tokens.marks_words:
        raise ValueError("the tokens are word pieces: give --bpe-model or --lexicon")
    else:
        encodings = [[list(word) for word in variant] for variant in case_variants]
    valid_tokens = tokens.ids.keys() - {tokens.names[tokens.blank], "<unk>"}
    valid_spellings = {
        word: [
            spelling for spelling in candidates if spelling and valid_tokens.issuperset(spelling)
        ]
        for word, *candidates in zip(words, *encodings, strict=True)
    }
    return {word: candidates[:1] for word, candidates in valid_spellings.items() if candidates}


def report_unspellable_words(unspellable: list[str], word_count: int) -> None:
    if 2 * len(unspellable) > word_count:
        raise ValueError(
            f"{len(unspellable):,} of {word_count:,} words have no spelling, such as "
            f"{unspellable[0]!r}; check letter case"
        )
    if unspellable:
        print(f"skipped {len(unspellable):,} words without a spelling, such as {unspellable[0]!r}")
