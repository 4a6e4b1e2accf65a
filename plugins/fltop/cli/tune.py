"""`fltop tune`: a dev set to a settings file and plots."""

import argparse
import sys
from pathlib import Path
from typing import Any

from fltop.cli.inputs import (
    add_input_arguments,
    find_token_file,
    index_utterances,
    list_emission_files,
    load_references,
)
from fltop.cli.outputs import prepare_output_directory
from fltop.files.atomic import atomic_write
from fltop.options import SETTING_NAMES
from fltop.options.flags import add_flags, resolve_options
from fltop.tuning.tuner import MIN_MARGIN, REFERENCE_BEAM, RELATIVE_MARGIN, Tuning, tune

_OUTPUT_NAMES = "settings.json", "weights.png", "speed.png"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_input_arguments(parser)
    add = parser.add_argument
    add("--text", type=Path, required=True, help="`id word ...` or `word ... (id)` references")
    add(
        "-o",
        "--out",
        type=Path,
        required=True,
        metavar="DIR",
        help=f"output directory for {', '.join(_OUTPUT_NAMES)}",
    )
    add("--overwrite", action="store_true", help="replace existing files in --out")
    add(
        "--margin",
        type=float,
        metavar="POINTS",
        help="tolerated WER increase over the unpruned search "
        f"(default: the larger of {MIN_MARGIN} and {RELATIVE_MARGIN:.0%}% of the WER)",
    )
    add(
        "--reference-beam",
        type=int,
        default=REFERENCE_BEAM,
        metavar="SIZE",
        help="beam size of the unpruned search (default: %(default)s)",
    )
    add_flags(parser, SETTING_NAMES)
    parser.epilog = "A pruning or search option passed as a flag is fixed at that value, not tuned."


def run_command(args: argparse.Namespace) -> None:
    files = list_emission_files(args.emissions)
    tokens, utterances = args.tokens or find_token_file(files), index_utterances(files)
    references = load_references(list(utterances), args.text)
    settings_path, *plot_paths = output_paths = [args.out / name for name in _OUTPUT_NAMES]
    prepare_output_directory(args.out, output_paths, args.overwrite)
    tuning = tune(
        {key: file[key] for key, file in utterances.items()},
        references,
        tokens,
        args.lm,
        args.lexicon,
        margin=args.margin,
        reference_beam=args.reference_beam,
        threads=args.threads,
        progress=True,
        **resolve_options(args),
    )
    tuning.save(settings_path)
    print(tuning.format_report(), f"Wrote {settings_path}", sep="\n")
    for path, figure in zip(plot_paths, _draw_figures(tuning), strict=True):
        if figure is None:  # A stale plot could be mistaken for this run's.
            path.unlink(missing_ok=True)
        else:
            with atomic_write(path) as temporary_path:
                figure.savefig(temporary_path, dpi=90)


def _draw_figures(tuning: Tuning) -> tuple[Any, Any]:
    """Return the weights figure and the speed figure, each None if it cannot be drawn."""
    try:
        from fltop.tuning import plot
    except ModuleNotFoundError as error:
        print(f"fltop tune: warning: no plots, since {error.name} is missing", file=sys.stderr)
        return None, None
    word_count = int(tuning.selected.word_counts.sum())
    return tuning.weights and plot.draw_weights(tuning.weights, word_count), plot.draw_speed(tuning)
