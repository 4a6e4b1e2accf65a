#!/usr/bin/env python3
"""Train a Kneser-Ney n-gram model, as `fltop lm train` does."""

import argparse
from pathlib import Path

from fltop.files.compressed import write_blocks
from fltop.lm.training import read_corpus, train_arpa
from fltop.runtime.process import run_script


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="an ARPA file")
    parser.add_argument("text", type=Path, help="one sentence per line")
    parser.add_argument("--order", type=int, default=4)
    parser.add_argument("--prune", action="store_true", help="drop n-grams with a count below n")
    args = parser.parse_args()

    prune_thresholds = range(args.order if args.prune else 0)
    write_blocks(args.output, train_arpa(read_corpus([args.text]), args.order, prune_thresholds))


if __name__ == "__main__":
    run_script(main)
