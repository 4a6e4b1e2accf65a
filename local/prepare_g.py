#!/usr/bin/env python3
"""Convert an ARPA file, plain or compressed, to G: a word acceptor in OpenFst's text format."""

import argparse
import tempfile
from pathlib import Path

import kaldilm

from fltop.files.compressed import prefix_errors_with_path, read_blocks, read_lines
from fltop.files.graphs import read_word_table
from fltop.files.text import write_text
from fltop.lm.arpa import read_arpa
from fltop.lm.tables import UNKNOWN_ID
from fltop.runtime.process import run_script


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("lang_dir", type=Path, help="as prepare_lang.py wrote it")
    parser.add_argument("arpa", type=Path)
    parser.add_argument("output", type=Path, help="icefall expects data/lm/G_3_gram.fst.txt")
    args = parser.parse_args()

    symbols = read_word_table(args.lang_dir / "words.txt")
    words = [word for word in symbols.values() if not word.startswith(("<", "#"))]
    with tempfile.TemporaryDirectory() as directory:
        arpa_path, table_path = Path(directory, "lm.arpa"), Path(directory, "words.txt")
        write_text(table_path, "".join(f"{word} {index}\n" for index, word in symbols.items()))
        # kaldilm aborts on a malformed file, and returns an empty G if no word matches.
        with prefix_errors_with_path(args.arpa), arpa_path.open("wb") as file:
            file.writelines(line + b"\n" for line in read_lines(args.arpa))
            file.flush()
            lm_word_ids = read_arpa(read_blocks(arpa_path)).get_word_ids(words)
        known_count = (lm_word_ids != UNKNOWN_ID).sum()
        if not known_count:
            raise ValueError(f"{args.arpa} has no word of {args.lang_dir}; check their letter case")
        text = kaldilm.arpa2fst(
            str(arpa_path), read_symbol_table=str(table_path), disambig_symbol="#0"
        )
    args.output.parent.mkdir(parents=True, exist_ok=True)
    write_text(args.output, text)
    print(f"{args.output}: {known_count:,} of the {len(words):,} words are in the LM")


if __name__ == "__main__":
    run_script(main)
