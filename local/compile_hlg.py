#!/usr/bin/env python3
"""Compile a lang dir's HLG.pt, with the attributes that icefall's has."""

import argparse
from pathlib import Path

import torch

import k2
from fltop.files.atomic import atomic_write
from fltop.files.graphs import read_word_table
from fltop.files.text import read_text
from fltop.k2 import load_graph
from fltop.runtime.process import run_script
from fltop.vocabulary.token_formats import read_tokens
from grammar import check_grammar


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lang_dir", type=Path, help="as prepare_lang.py wrote it")
    parser.add_argument("g", type=Path, help="as prepare_g.py wrote it for this lang dir")
    args = parser.parse_args()

    max_token = len(read_tokens(args.lang_dir / "tokens.txt")) - 1
    word_ids = {word: index for index, word in read_word_table(args.lang_dir / "words.txt").items()}
    lexicon = k2.arc_sort(load_graph(args.lang_dir / "L_disambig.pt"))
    text = read_text(args.g)
    check_grammar(text, args.g, args.lang_dir)
    grammar = k2.arc_sort(k2.Fsa.from_openfst(text, acceptor=False))

    lg = k2.connect(k2.determinize(k2.connect(k2.compose(lexicon, grammar))))
    lg.labels = lg.labels.masked_fill(lg.labels > max_token, 0)  # Remove disambiguation symbols.
    lg = k2.connect(k2.remove_epsilon(lg))
    lg.aux_labels = lg.aux_labels.remove_values_eq(0).remove_values_eq(word_ids["#0"])
    hlg = k2.compose(k2.ctc_topo(max_token), k2.arc_sort(lg), inner_labels="tokens")
    hlg = k2.arc_sort(k2.connect(hlg))

    with (
        atomic_write(args.lang_dir / "HLG.pt") as temporary_path,
        temporary_path.open("wb") as file,
    ):
        torch.save(hlg.as_dict(), file)
    print(f"{args.lang_dir / 'HLG.pt'}: {hlg.shape[0]:,} states, {hlg.num_arcs:,} arcs")


if __name__ == "__main__":
    run_script(main)
