#!/usr/bin/env python3
"""Write a lang dir as icefall lays it out: symbol tables, lexicons, L.pt and L_disambig.pt.

Words are spelled by --lexicon, by --bpe-model, or else letter by letter. k2 requires blank at id 0,
so a blank with another id moves to 0, and the ids before it increase by one.
"""

import argparse
from collections import Counter
from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path

import torch

from fltop.files.text import read_text, split_fields, write_text
from fltop.runtime.process import run_script
from fltop.vocabulary.lexicon_formats import load_lexicon
from fltop.vocabulary.token_formats import load_tokens
from fltop.vocabulary.tokens import Tokens
from spelling import (
    RESERVED_WORDS,
    load_sentencepiece_encoder,
    report_unspellable_words,
    spell_words,
)

LexiconEntry = tuple[str, tuple[str, ...]]  # A word and one of its spellings.

BACKOFF_SYMBOL = "#0"


def main() -> None:
    args = parse_arguments()
    tokens = load_tokens(args.tokens, args.blank, args.separator)
    # A symbol table cannot contain a space.
    names = ["<space>" if name == " " else name for name in tokens.names]
    entries = [
        (word, tuple(names[token] for token in spelling))
        for word, spelling in load_spellings(args, tokens)
    ]
    separator = None if tokens.separator is None else names[tokens.separator]
    del names[tokens.blank]
    disambiguated, disambiguation_symbols = add_disambiguation_symbols(entries)
    token_ids = build_symbol_table(["<blk>", *names, BACKOFF_SYMBOL, *disambiguation_symbols])
    words = sorted({word for word, _ in entries})
    word_ids = build_symbol_table(["<eps>", "<UNK>", *words, BACKOFF_SYMBOL, "<s>", "</s>"])

    args.lang_dir.mkdir(parents=True, exist_ok=True)
    write_rows(args.lang_dir / "tokens.txt", token_ids.items())
    write_rows(args.lang_dir / "words.txt", word_ids.items())
    # Models repeat the separator in pauses.
    self_loops = [(token_ids[separator], 0)] if separator else []
    backoff = (token_ids[BACKOFF_SYMBOL], word_ids[BACKOFF_SYMBOL])
    for suffix, lexicon, extra_loops in (
        ("", entries, []),
        ("_disambig", disambiguated, [backoff]),
    ):
        write_rows(args.lang_dir / f"lexicon{suffix}.txt", ((w, *s) for w, s in lexicon))
        fst = build_lexicon_fst(lexicon, token_ids, word_ids, self_loops + extra_loops)
        torch.save(fst, args.lang_dir / f"L{suffix}.pt")
    if args.bpe_model:
        (args.lang_dir / "bpe.model").write_bytes(args.bpe_model.read_bytes())
    print(f"{args.lang_dir}: {len(words):,} words in {len(tokens.names):,} tokens")


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lang_dir", type=Path)
    parser.add_argument("--tokens", type=Path, help="the model's token file (default: --bpe-model)")
    parser.add_argument("--words", type=Path, help="a word list or words.txt (default: --lexicon)")
    spelling_source = parser.add_mutually_exclusive_group()
    spelling_source.add_argument("--lexicon", type=Path, help="`word token token ...` lines")
    spelling_source.add_argument("--bpe-model", type=Path, help="a sentencepiece model")
    parser.add_argument("--blank", help="default: detected by name")
    parser.add_argument("--separator", help="the word separator (default: detected by name)")
    args = parser.parse_args()
    args.tokens = args.tokens or args.bpe_model
    if not args.tokens or not (args.words or args.lexicon):
        parser.error("give --tokens or --bpe-model, and --words or --lexicon")
    return args


def load_spellings(args: argparse.Namespace, tokens: Tokens) -> list[tuple[str, tuple[int, ...]]]:
    words = read_word_list(args.words) if args.words else None
    encode = load_sentencepiece_encoder(args.bpe_model) if args.bpe_model else None
    lexicon = load_lexicon(args.lexicon or spell_words(words or [], encode, tokens), tokens, "")
    requested_words = set(lexicon.words if words is None else words)
    token_ids = lexicon.tokens.tolist()
    entries = {
        (lexicon.words[word], tuple(token_ids[start:stop]))
        for word, (start, stop) in zip(lexicon.word_ids, pairwise(lexicon.starts), strict=True)
        if lexicon.words[word] in requested_words
        and lexicon.words[word].lower() not in RESERVED_WORDS
    }
    if words:
        report_unspellable_words(
            sorted(requested_words - {word for word, _ in entries}), len(requested_words)
        )
    return sorted(entries)


def read_word_list(path: Path) -> list[str]:
    words = []
    for line_number, fields in enumerate(map(split_fields, read_text(path).split("\n")), 1):
        if len(fields) > 2 or (len(fields) == 2 and not fields[1].isdecimal()):
            raise ValueError(f"{path}, line {line_number}: expected `word` or `word id`")
        words += [word for word in fields[:1] if word.lower() not in RESERVED_WORDS]
    if not words:
        raise ValueError(f"{path} contains no words")
    return words


def add_disambiguation_symbols(entries: list[LexiconEntry]) -> tuple[list[LexiconEntry], list[str]]:
    """Append `#n` to each spelling that is a prefix or a duplicate of another.

    LG can then be determinised. Returns the new entries, and the symbols that they use.
    """
    prefix_counts = Counter(
        spelling[:end] for _, spelling in entries for end in range(len(spelling) + 1)
    )
    last_symbol: Counter[tuple[str, ...]] = Counter()
    disambiguated = []
    for word, spelling in entries:
        if prefix_counts[spelling] > 1:
            last_symbol[spelling] += 1
            spelling = (*spelling, f"#{last_symbol[spelling]}")
        disambiguated.append((word, spelling))
    return disambiguated, [f"#{n + 1}" for n in range(max(last_symbol.values(), default=0))]


def build_lexicon_fst(
    entries: list[LexiconEntry],
    token_ids: dict[str, int],
    word_ids: dict[str, int],
    self_loops: list[tuple[int, int]],
) -> dict[str, torch.Tensor]:
    """Build L, in the format of `k2.Fsa.as_dict` for an arc-sorted graph.

    It has a cycle through state 0 for each of `entries`, and for each (token, word) of
    `self_loops`.
    """
    arcs, next_state = [(0, 0, token, word) for token, word in self_loops], 1
    for word, spelling in entries:
        states = [0, *range(next_state, next_state + len(spelling) - 1), 0]
        next_state += len(spelling) - 1
        for index, token in enumerate(spelling):
            output = 0 if index else word_ids[word]
            arcs.append((states[index], states[index + 1], token_ids[token], output))
    arcs.append((0, next_state, -1, -1))
    arcs.sort(key=lambda arc: (arc[0], arc[2] % 2**32, arc[1]))  # The final label comes last.
    table = torch.tensor(arcs, dtype=torch.int32)
    outputs = table[:, 3].clone()
    table[:, 3] = 0  # k2's fourth column is the score.
    return {"arcs": table, "aux_labels": outputs}


def build_symbol_table(symbols: list[str]) -> dict[str, int]:
    for symbol, count in Counter(symbols).items():
        if count > 1 or symbol.split() != [symbol]:
            raise ValueError(f"{symbol!r} cannot be in a lang dir: it is reserved, or white space")
    return {symbol: index for index, symbol in enumerate(symbols)}


def write_rows(path: Path, rows: Iterable[Iterable[object]]) -> None:
    write_text(path, "".join(" ".join(map(str, row)) + "\n" for row in rows))


if __name__ == "__main__":
    run_script(main)
