#!/usr/bin/env python3
"""Compile a lang dir's HLG.fst, in OpenFst's format as icefall's is. It needs no k2."""

import argparse
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import kaldifst

from fltop.files.atomic import atomic_write
from fltop.files.graphs import FINAL_LABEL, read_k2_graph, read_word_table
from fltop.files.text import read_text
from fltop.runtime.process import run_script
from fltop.vocabulary.token_formats import read_tokens
from grammar import check_grammar


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lang_dir", type=Path, help="as prepare_lang.py wrote it")
    parser.add_argument("g", type=Path, help="as prepare_g.py wrote it for this lang dir")
    args = parser.parse_args()

    text = read_text(args.g)
    check_grammar(text, args.g, args.lang_dir)
    lexicon, grammar = read_lexicon_fst(args.lang_dir), kaldifst.compile(text, acceptor=False)
    lg = compose_fsts(lexicon, grammar)
    kaldifst.determinize_star(lg)
    kaldifst.minimize_encoded(lg)
    tokens_path = args.lang_dir / "tokens.txt"
    topology = build_ctc_topology(len(read_tokens(tokens_path)), len(read_word_table(tokens_path)))
    hlg = compose_fsts(topology, lg)

    with atomic_write(args.lang_dir / "HLG.fst") as temporary_path:
        if not hlg.write(str(temporary_path)):
            raise OSError(f"{temporary_path} could not be written")
    arc_count = sum(map(hlg.num_arcs, range(hlg.num_states)))
    print(f"{args.lang_dir / 'HLG.fst'}: {hlg.num_states:,} states, {arc_count:,} arcs")


def read_lexicon_fst(lang_dir: Path) -> Any:
    graph = read_k2_graph(lang_dir / "L_disambig.pt")
    arcs = zip(graph.arcs.tolist(), graph.attributes["aux_labels"].tolist(), strict=True)
    return build_fst(
        (source,) if token == FINAL_LABEL else (source, target, token, word)
        for (source, target, token, _), word in arcs
    )


def build_ctc_topology(vocab_size: int, symbol_count: int) -> Any:
    """Build H, with one state per previous token.

    Input labels are token ids plus 1, since 0 is epsilon. The ids from `vocab_size` up to
    `symbol_count` are the disambiguation symbols, which consume no frame.
    """
    rows: list[tuple[int, ...]] = []
    for last_token in range(vocab_size):
        rows += (
            (last_token, token, token + 1, token * (token != last_token))
            for token in range(vocab_size)
        )
        rows += ((last_token, last_token, 0, symbol) for symbol in range(vocab_size, symbol_count))
        rows.append((last_token,))
    return build_fst(rows)


def build_fst(rows: Iterable[tuple[int, ...]]) -> Any:
    """`rows` are (source, target, input, output) or (final_state,). The first is at the start."""
    text = "\n".join(" ".join(map(str, row)) for row in rows)
    return kaldifst.compile(text, acceptor=False, keep_state_numbering=True)


def compose_fsts(first: Any, second: Any) -> Any:
    kaldifst.arcsort(first, sort_type="olabel")
    kaldifst.arcsort(second, sort_type="ilabel")
    return kaldifst.compose(first, second)


if __name__ == "__main__":
    run_script(main)
