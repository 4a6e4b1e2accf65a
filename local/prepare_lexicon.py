#!/usr/bin/env python3
"""Write a model's tokens.txt, with blank first, and a lexicon.txt of a language model's words."""

import argparse
from pathlib import Path

from fltop.files.text import read_fields, write_text
from fltop.lm import load_lm
from fltop.runtime.process import run_script
from fltop.vocabulary.token_formats import load_tokens
from fltop.vocabulary.tokens import Tokens
from spelling import (
    RESERVED_WORDS,
    Encode,
    load_sentencepiece_encoder,
    report_unspellable_words,
    spell_words,
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lang_dir", type=Path)
    model = parser.add_mutually_exclusive_group(required=True)
    model.add_argument("--bpe-model", type=Path)
    model.add_argument("--pretrained", help="a Hugging Face CTC model, by name or directory")
    parser.add_argument("--lm", type=Path, required=True, help="an ARPA file or a KenLM binary")
    parser.add_argument("--words", type=Path, help="additional words: the first field of each line")
    args = parser.parse_args()

    encode: Encode | None
    if args.bpe_model:
        tokens, encode = load_tokens(args.bpe_model), load_sentencepiece_encoder(args.bpe_model)
    else:
        tokens, encode = load_pretrained_tokens(args.pretrained)
    extra_words = [fields[0] for fields in read_fields(args.words) if fields] if args.words else []
    lm_words = load_lm(args.lm).list_words() or []
    if not lm_words and not extra_words:
        raise ValueError(f"{args.lm} was saved without its words; list them with --words")
    # The LM's words come last, so their letter case takes precedence.
    word_by_casefold = {word.casefold(): word for word in [*extra_words, *lm_words]}
    words = sorted(
        word for folded, word in word_by_casefold.items() if folded not in RESERVED_WORDS
    )
    spellings = spell_words(words, encode, tokens)
    report_unspellable_words([word for word in words if word not in spellings], len(words))

    table = "".join(f"{name} {index}\n" for index, name in enumerate(tokens.names))
    write_text(args.lang_dir / "tokens.txt", table)
    rows = (" ".join([word, *spelling]) for word, (spelling,) in spellings.items())
    write_text(args.lang_dir / "lexicon.txt", "".join(f"{row}\n" for row in rows))
    print(f"{len(spellings):,} words in {len(tokens.names):,} tokens")


def load_pretrained_tokens(name: str) -> tuple[Tokens, Encode | None]:
    """Return the tokens in emit.py's column order, and an encoder if they are word pieces."""
    from fltop.transcription.pretrained import PretrainedModel

    model = PretrainedModel(name)
    # A model's word separator can be any token, even a space, which a symbol table cannot contain.
    names = ["|" if token == model.separator else token for token in model.tokens]
    del names[model.blank]
    tokens = load_tokens(["<blk>", *names], blank=0)
    if tokens.separator is not None:
        return tokens, None
    return tokens, lambda words: list(map(model.tokenizer.tokenize, words))


if __name__ == "__main__":
    run_script(main)
