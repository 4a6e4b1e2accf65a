"""`fltop score`: score the hypotheses of one or two systems against references."""

import argparse
import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from fltop.evaluation.bootstrap import MIN_UTTERANCES, Interval, compute_paired_interval
from fltop.evaluation.transcripts import TRANSCRIPT_FORMATS, read_transcript_files
from fltop.evaluation.wer import ErrorAnalysis, format_alignment, split_words
from fltop.transcription.transcript import replace_unprintable


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("references", type=Path, help="one reference transcript per line")
    add("hypotheses", type=Path, help="one hypothesis per line")
    add("other", type=Path, nargs="?", help="a second system's hypotheses, for comparison")
    add(
        "--format",
        choices=TRANSCRIPT_FORMATS,
        help="`id word ...`, sclite's `word ... (id)`, or lines without ids (default: detected)",
    )
    add(
        "--mode",
        choices=("present", "all", "strict"),
        default="present",
        help="a reference without a hypothesis is skipped, scored against an empty one, or fatal "
        "(default: %(default)s)",
    )
    add("--normalize", action="store_true", help="ignore punctuation, as well as letter case")
    add("--keep-case", action="store_true", help="count a difference in letter case as an error")
    add("--align", action="store_true", help="print the alignment of each utterance with errors")
    add(
        "--confusions",
        type=int,
        default=10,
        metavar="N",
        help="print the N most frequent errors (default: %(default)s)",
    )
    add("--json", action="store_true", help="print an object with `wer` and `cer`, in percent")


def run_command(args: argparse.Namespace) -> None:
    if args.confusions < 0:
        raise ValueError(f"--confusions must be 0 or more, not {args.confusions}")
    paths = [path for path in (args.hypotheses, args.other) if path]
    references, *systems = read_transcript_files([args.references, *paths], args.format)
    reports = [
        _Report(path, references, hypotheses, args)
        for path, hypotheses in zip(paths, systems, strict=True)
    ]
    if args.json:
        fields = reports[0].to_dict()
        if args.other:
            common_count, interval = _compare_systems(*reports)
            fields["other"] = reports[1].to_dict()
            fields["difference"] = interval and {"utterances": common_count, **interval._asdict()}
        print(json.dumps(fields))
    else:
        sections = [list(report.format_lines()) for report in reports]
        sections += [[_format_comparison(*reports)]] if args.other else []
        print("\n\n".join("\n".join(map(replace_unprintable, lines)) for lines in sections))


class _Report:
    """The errors of the `hypotheses` from `path`, with the details that `args` requests."""

    def __init__(
        self,
        path: Path,
        references: dict[str, str],
        hypotheses: dict[str, str],
        args: argparse.Namespace,
    ) -> None:
        if unknown_ids := [key for key in hypotheses if key not in references]:
            raise ValueError(
                f"{args.references} lacks {len(unknown_ids)} of the utterances of {path}, "
                f"such as {unknown_ids[0]!r}; if the lines have no ids, pass --format lines"
            )
        missing_ids = [key for key in references if key not in hypotheses]
        if missing_ids and args.mode == "strict":
            raise ValueError(
                f"{path} lacks {len(missing_ids):,} of the {len(references):,} utterances of "
                f"{args.references}, such as {missing_ids[0]!r}, which --mode strict requires"
            )
        if args.mode == "all":
            hypotheses = hypotheses | dict.fromkeys(missing_ids, "")
        if not hypotheses:
            raise ValueError(f"{path} contains no transcripts")
        split = partial(split_words, keep_case=args.keep_case, keep_punctuation=not args.normalize)
        try:
            self.analysis = ErrorAnalysis(references, hypotheses, split)
        except ValueError as error:
            raise ValueError(f"{args.references}: {error}") from None
        self.path, self._show_alignments = path, args.align
        self._missing_count = len(missing_ids)
        self._confusions = self.analysis.count_confusions()[: args.confusions]

    def format_lines(self) -> Iterator[str]:
        yield self.analysis.word_errors.format_summary("WER")
        yield self.analysis.character_errors.format_summary("CER")
        yield (
            f"{self.path}: {len(self.analysis.pairs):,} utterances; "
            f"{self._missing_count:,} references have no hypothesis"
        )
        if self._confusions:
            yield "Most frequent errors (reference->hypothesis):"
            yield from (f"{count:7} {format_alignment([pair])}" for pair, count in self._confusions)
        if self._show_alignments:
            yield from (f"{key} {text}" for key, text in self._format_alignments().items())

    def to_dict(self) -> dict[str, Any]:
        word_errors = self.analysis.word_errors
        return {
            "file": str(self.path),
            "wer": word_errors.percent,
            "cer": self.analysis.character_errors.percent,
            "errors": word_errors.errors,
            "words": word_errors.reference_length,
            "insertions": word_errors.insertions,
            "deletions": word_errors.deletions,
            "substitutions": word_errors.substitutions,
            "utterances": len(self.analysis.pairs),
            "missing": self._missing_count,
            "confusions": [
                {"reference": reference, "hypothesis": hypothesis, "count": count}
                for (reference, hypothesis), count in self._confusions
            ],
            **({"alignments": self._format_alignments()} if self._show_alignments else {}),
        }

    def _format_alignments(self) -> dict[str, str]:
        return {
            key: format_alignment(self.analysis.alignments[key])
            for key, counts in self.analysis.by_utterance.items()
            if counts.errors
        }


def _compare_systems(first: _Report, second: _Report) -> tuple[int, Interval | None]:
    """Return the number of common utterances, and the WER of `second` minus `first` on them."""
    baseline, other = first.analysis.by_utterance, second.analysis.by_utterance
    rows = np.array(
        [
            (other[key].errors, baseline[key].errors, baseline[key].reference_length)
            for key in sorted(baseline.keys() & other.keys())
        ]
    )
    has_words = len(rows) and rows[:, 2].any()
    return len(rows), compute_paired_interval(*rows.T) if has_words else None


def _format_comparison(first: _Report, second: _Report) -> str:
    common_count, interval = _compare_systems(first, second)
    if interval is None:
        return "The two files have no reference words in common, so they cannot be compared."
    if common_count < MIN_UTTERANCES:
        conclusion = f"A reliable interval needs {MIN_UTTERANCES} utterances or more."
    elif interval.low <= 0 <= interval.high:
        conclusion = "The difference is not significant."
    else:
        conclusion = f"{first.path if interval.low > 0 else second.path} is better."
    return (
        f"WER of {second.path} minus that of {first.path}, with its 95% interval, "
        f"on {common_count:,} utterances: {interval}. {conclusion}"
    )
