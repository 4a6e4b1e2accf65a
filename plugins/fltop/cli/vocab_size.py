"""`fltop vocab-size`: recommend a sentencepiece vocabulary size for a corpus."""

import argparse
import json
import sys
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("corpus", nargs="+", type=Path, help="plain text, Kaldi text or lhotse JSONL; may be .gz")
    add(
        "--model-type",
        choices=["bpe", "unigram"],
        default="bpe",
        help='icefall\'s "BPE" models are unigram (default: %(default)s)',
    )
    add(
        "--format",
        choices=["auto", "text", "kaldi", "lhotse"],
        default="auto",
        help="kaldi drops the id on each line; auto fails if the format is ambiguous",
    )
    add(
        "--frame-rate",
        type=float,
        metavar="HZ",
        help="the acoustic model's output frame rate; excludes sizes that CTC cannot align",
    )

    add = parser.add_argument_group("output").add_argument
    add("--details", action="store_true", help="also print the fit, and the other scaling's result")
    add("--json", action="store_true", help="print an object whose `recommended` is the size")
    add("--plot", type=Path, metavar="FILE", help="plot the cost and its terms as PNG, SVG or PDF")
    add(
        "--lang-dir", type=Path, metavar="DIR", help="output directory for bpe.model and tokens.txt"
    )
    add("--overwrite", action="store_true", help="replace existing files in --lang-dir")

    add = parser.add_argument_group("method").add_argument
    default = "(default: %(default)s)"
    add("--scaling", choices=["paper1", "paper2"], default="paper1", help=f"cost scaling {default}")
    add(
        "--weights",
        type=float,
        nargs=3,
        default=(1, 1, 1),
        metavar=("SIZE", "IMBALANCE", "TOKENS"),
        help="weights of the cost terms (default: equal)",
    )
    add("--fit", choices=["poly-exp", "quadratic"], default="poly-exp", help=default)
    add("--max-size", type=int, default=5000, metavar="N", help=f"largest size to try {default}")
    add("--character-coverage", type=float, default=1.0, metavar="FRACTION", help=default)
    add("--seed", type=int, default=0, help=f"seed of the random weights {default}")

    add = parser.add_argument_group("unigram sweep").add_argument
    add("--jobs", type=int, metavar="N", help="parallel training jobs (default: one per core)")
    add("--cache", type=Path, metavar="DIR", help="model cache (default: ~/.cache/fltop)")
    add("--no-cache", action="store_true", help="neither read nor write the model cache")


def run_command(args: argparse.Namespace) -> None:
    # Imported late, so that --help works without the calculus extra.
    from fltop.calculus import TrainerOptions, advice, report, unigram

    # Validate the output paths before the sweep, which can take minutes.
    if args.lang_dir:
        advice.check_output_paths(args.lang_dir, overwrite=args.overwrite)
    if args.plot:
        from fltop.calculus import plot

        plot.check_plot_path(args.plot)

    result = advice.recommend(
        args.corpus,
        args.model_type,
        format=args.format,
        frame_rate=args.frame_rate,
        scaling=args.scaling,
        weights=args.weights,
        fit=args.fit,
        max_size=args.max_size,
        options=TrainerOptions(character_coverage=args.character_coverage),
        seed=args.seed,
        cache=None if args.no_cache else args.cache or unigram.get_default_cache_directory(),
        jobs=args.jobs,
        progress=True,
    )
    if args.json:
        print(json.dumps(report.serialize_advice(result)))
    else:
        print(report.format_report(result, details=args.details))
    for warning in result.warnings:
        print(f"fltop vocab-size: warning: {warning}", file=sys.stderr)
    if args.lang_dir:
        result.save(args.lang_dir, overwrite=args.overwrite)
    if args.plot:
        plot.save_plot(result, args.plot)
