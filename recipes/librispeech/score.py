#!/usr/bin/env python3
"""Score the output of decode.py: write icefall's files for each test set, and results.md."""

import argparse
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import reports
from fltop.evaluation.wer import ErrorAnalysis, read_references, split_words
from fltop.files.text import read_text, write_text
from fltop.runtime.process import run_script

HEADINGS = ("Test set", "Method", "FLToP", "WER", "CER", "Time (s)", "Speed-up")
_TEXT_COLUMN_COUNT = 3


@dataclass
class DecodingResult:
    method: str
    variant: str
    device: str
    seconds: float
    analysis: ErrorAnalysis

    @property
    def setting(self) -> str:
        return f"{self.method}-{self.variant}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path)
    parser.add_argument("--decoded", type=Path, nargs="+", required=True, help="from decode.py")
    parser.add_argument("--manifests", type=Path, nargs="+", required=True, help="one per test set")
    args = parser.parse_args()

    rows: list[tuple[str, ...]] = []
    for manifests in args.manifests:
        name, references = manifests.name, read_references(manifests / "text")
        results = [read_result(directory / name, references) for directory in args.decoded]
        for result in results:
            suffix = f"{name}-{result.setting}.txt"
            write_lines(args.output / f"recogs-{suffix}", reports.format_recogs(result.analysis))
            write_lines(args.output / f"errs-{suffix}", reports.format_errs(result.analysis))
        summary = reports.format_wer_summary(
            {result.setting: result.analysis.word_errors.percent for result in results}
        )
        write_lines(args.output / f"wer-summary-{name}.txt", summary)
        if (scored_count := len(results[0].analysis.pairs)) < len(references):
            name += f" ({scored_count:,} of {len(references):,})"
        rows += make_table_rows(name, results)
    write_lines(args.output / "results.md", format_markdown_table([HEADINGS, *rows]))


def read_result(directory: Path, references: dict[str, str]) -> DecodingResult:
    shards = [json.loads(read_text(path)) for path in directory.glob("[0-9]*.json")]
    if not shards:
        raise ValueError(f"{directory} contains no transcripts; decode that set first")
    texts = {key: text for shard in shards for key, text in shard["texts"].items()}
    if unknown_ids := texts.keys() - references.keys():
        raise ValueError(
            f"{directory} has {min(unknown_ids)}, which is not in its set; decode again"
        )
    return DecodingResult(
        method=shards[0]["method"],
        variant=shards[0]["variant"],
        device=shards[0]["device"],
        seconds=sum(shard["seconds"] for shard in shards),
        analysis=ErrorAnalysis(references, dict(sorted(texts.items())), split_uppercase_words),
    )


def split_uppercase_words(*texts: str) -> list[list[str]]:
    """Return the words that `fltop score` compares, in upper case as LibriSpeech has them."""
    return [[word.upper() for word in words] for words in split_words(*texts)]


def make_table_rows(test_set: str, results: list[DecodingResult]) -> Iterator[tuple[str, ...]]:
    baseline_seconds = {
        result.method: result.seconds for result in results if result.variant != "fltop"
    }
    for result in results:
        with_fltop = result.variant == "fltop"
        has_baseline = with_fltop and result.method in baseline_seconds and result.seconds > 0
        yield (
            test_set,
            result.method
            + " (fltop's search, unpruned)" * (result.variant == "unpruned")
            + " (GPU)" * (result.device == "cuda"),
            "yes" if with_fltop else "no",
            f"{result.analysis.word_errors.percent:.2f}",
            f"{result.analysis.character_errors.percent:.2f}",
            f"{result.seconds:.3f}",
            f"{baseline_seconds[result.method] / result.seconds:.1f}x" if has_baseline else "",
        )


def format_markdown_table(rows: list[tuple[str, ...]]) -> Iterator[str]:
    """Yield the lines of a table of `rows`, padded to be readable in a terminal too."""
    cells = [[cell.replace("|", "\\|") for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    alignments = ["<" if i < _TEXT_COLUMN_COUNT else ">" for i in range(len(widths))]
    columns = list(zip(alignments, widths, strict=True))
    cells.insert(1, [("-" if align == "<" else ":").rjust(width, "-") for align, width in columns])
    row_format = " | ".join(f"{{:{align}{width}}}" for align, width in columns)
    for row in cells:
        yield f"| {row_format.format(*row)} |"


def write_lines(path: Path, lines: Iterable[str]) -> None:
    write_text(path, "".join(f"{line}\n" for line in lines))


if __name__ == "__main__":
    run_script(main)
