#!/usr/bin/env python3
"""Write the recommended vocabulary size to OUTPUT/size, with report.txt and cost.png."""

import argparse
from pathlib import Path

from fltop.calculus import plot, recommend, report
from fltop.files.text import write_text
from fltop.runtime.process import run_script


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("text", type=Path, help="one sentence per line")
    parser.add_argument("--model-type", choices=["bpe", "unigram"], default="bpe")
    args = parser.parse_args()

    advice = recommend(args.text, args.model_type, format="text")
    plot.save_plot(advice, args.output / "cost.png")
    write_text(args.output / "report.txt", f"{report.format_report(advice, details=True)}\n")
    write_text(args.output / "size", f"{advice.size}\n")
    print(f"Recommended: {advice.size} ({advice.choice.reason})", *advice.warnings, sep="\n")


if __name__ == "__main__":
    run_script(main)
