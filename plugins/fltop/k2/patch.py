"""Patches `k2.intersect_dense_pruned`, which produces all of icefall's lattices."""

import argparse
import importlib
from functools import partial
from typing import Any

from fltop.options import PRUNING_NAMES, RELATIVE_THRESHOLD, TOP_N, PruningRule, select_keys
from fltop.options.flags import add_flags
from fltop.runtime.patching import Patch, count_frames

_patch = Patch()


def install(
    top_n: int | None = TOP_N,
    relative_threshold: float = RELATIVE_THRESHOLD,
    strict_pruning: bool = False,
) -> Patch:
    """Make `k2.intersect_dense_pruned` prune, before or after icefall has been imported.

    `uninstall()`, or the end of a `with install(...):` block, undoes it.

    Args:
        top_n, relative_threshold: FLToP's N and R.
        strict_pruning: never restore a pruned token.

    Example:
        with fltop.k2.install(top_n=4):
            lattice = k2.intersect_dense_pruned(HLG, dense, 20, 8, 30, 10000)
    """
    rule = PruningRule(top_n, relative_threshold, strict_pruning)
    k2: Any = importlib.import_module("k2")

    def intersect_dense_pruned(a_fsas: Any, b_fsas: Any, *args: Any, **kwargs: Any) -> Any:
        from fltop.k2 import decoding

        run_k2_search = partial(k2.autograd.intersect_dense_pruned, a_fsas, b_fsas, *args, **kwargs)
        if decoding.should_delegate_to_k2(rule, b_fsas.scores, a_fsas):
            return run_k2_search()
        count_frames("fltop.k2", b_fsas.duration.tolist())
        # k2 accepts the unsorted output of ctc_graph and modified ctc_topo; scripts rely on it.
        options = select_keys(vars(rule), PRUNING_NAMES) | kwargs
        lattice = decoding.intersect_dense_pruned(k2.arc_sort(a_fsas), b_fsas, *args, **options)
        return decoding.PrunedLattice.convert(lattice, run_k2_search)

    for module in (k2, k2.decode):  # k2.get_lattice uses the copy in k2.decode.
        _patch.replace(module, "intersect_dense_pruned", intersect_dense_pruned)
    return _patch


def uninstall() -> None:
    """Restore the original `k2.intersect_dense_pruned`.

    Example:
        fltop.k2.uninstall()
    """
    _patch.undo()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add `--top-n`, `--relative-threshold` and `--strict-pruning` to a script's flags.

    Args:
        parser: the script's parser. Pass the values on to `install` or `get_lattice`.

    Example:
        fltop.k2.add_arguments(parser)
        args = parser.parse_args()
        fltop.k2.install(args.top_n, args.relative_threshold, args.strict_pruning)
    """
    add_flags(parser, PRUNING_NAMES)
    parser.set_defaults(top_n=TOP_N, relative_threshold=RELATIVE_THRESHOLD, strict_pruning=False)
