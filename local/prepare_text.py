#!/usr/bin/env python3
"""Write the training text of the vocabulary and the language model, in upper case."""

import argparse
from pathlib import Path

from fltop.evaluation.wer import read_references
from fltop.files.text import read_fields, write_text
from fltop.runtime.process import run_script


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("transcripts", type=Path, help="`id word word ...` lines")
    parser.add_argument("--extra-text", type=Path, help="one sentence per line, without ids")
    args = parser.parse_args()

    sentences = list(read_references(args.transcripts).values())
    if args.extra_text:
        sentences += [" ".join(words).upper() for words in read_fields(args.extra_text) if words]
    write_text(args.output, "".join(f"{sentence}\n" for sentence in sentences))
    print(f"{len(sentences):,} sentences")


if __name__ == "__main__":
    run_script(main)
