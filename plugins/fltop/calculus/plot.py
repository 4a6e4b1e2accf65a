"""The plot of Δ, Θ and the cost, measured and fitted."""

from pathlib import Path

import numpy as np

from fltop.calculus.advice import Advice
from fltop.calculus.cost import COST_TOLERANCE
from fltop.files.atomic import atomic_write
from fltop.files.text import FilePath

try:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure
    from matplotlib.ticker import EngFormatter, LogLocator, NullFormatter, ScalarFormatter
except ImportError:
    raise ImportError("matplotlib is missing; it comes with the calculus extra") from None

_FORMATS = (".png", ".svg", ".pdf")


def check_plot_path(path: FilePath) -> None:
    if Path(path).suffix.lower() not in _FORMATS:
        raise ValueError(f"the plot's name must end in one of {', '.join(_FORMATS)}, not {path}")
    if not Path(path).parent.is_dir():
        raise ValueError(f"there is no directory {Path(path).parent} for the plot")


def save_plot(advice: Advice, path: FilePath) -> None:
    """Plot Δ and Θ over the whole range, and beside them the cost near its minimum."""
    check_plot_path(path)
    curve, solution = advice.curve, advice.choice.solution
    figure = Figure(figsize=(10, 5.2), layout="constrained")
    panels = figure.subplot_mosaic([["delta", "cost"], ["theta", "cost"]], width_ratios=[2, 3])
    fit_sizes = np.geomspace(*solution.window, 200)
    for name, title, yscale, values, fit in [
        ("delta", "Δ, imbalance", "log", curve.delta, solution.delta),
        ("theta", "Θ, tokens in the corpus", "linear", curve.theta, solution.theta),
    ]:
        axes = panels[name]
        _draw_points(axes, curve.sizes, values)
        axes.plot(fit_sizes, fit(fit_sizes), "C1", label=f"{solution.form}, R² {fit.r_squared:.3f}")
        axes.set(xscale="log", yscale=yscale, ylabel=title)
        axes.xaxis.set_major_formatter(ScalarFormatter())
        axes.legend()
    panels["theta"].yaxis.set_major_formatter(EngFormatter())
    panels["theta"].set_xlabel("vocabulary size n")
    _draw_cost(panels["cost"], advice, fit_sizes)
    with atomic_write(Path(path)) as temporary_path:
        figure.savefig(temporary_path, dpi=90)


def _draw_cost(axes: Axes, advice: Advice, fit_sizes: np.ndarray) -> None:
    curve, choice, solution = advice.curve, advice.choice, advice.choice.solution
    max_size = max(fit_sizes[-1], 1.5 * choice.size)
    in_range = (fit_sizes[0] <= curve.sizes) & (curve.sizes <= max_size)
    sizes, costs = curve.sizes[in_range], solution.cost.evaluate_curve(curve)[in_range]
    excluded = ~curve.is_alignable[in_range]
    _draw_points(axes, sizes[~excluded], costs[~excluded])
    if excluded.any():
        axes.plot(sizes[excluded], costs[excluded], "C3x", ms=4, label="measured; cannot align")
    axes.plot(fit_sizes, solution(fit_sizes), "C1", label=f"{solution.form} fit")
    band_label = "cost within {:.0%}, {}-{}".format(COST_TOLERANCE, *choice.band)
    axes.axvspan(*choice.band, color="C2", alpha=0.15, label=band_label)
    if (optimum := solution.find_optimum()) is not None:
        axes.plot(optimum, solution(optimum), "k*", ms=11, label=f"fitted minimum, {optimum:.1f}")
    axes.axvline(choice.size, color="C2", label=f"recommended, {choice.size}")
    axes.set(
        title=f"{advice.model_type}, {advice.corpus.num_words:,} words",
        xscale="log",
        xlabel="vocabulary size n",
        ylabel=f"cost, {solution.cost.scaling} scaling",
    )
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 3, 5, 7)))
    axes.xaxis.set_major_formatter(ScalarFormatter())
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.legend(loc="upper center", bbox_to_anchor=(0.5, -0.13), ncols=3, fontsize="small")


def _draw_points(axes: Axes, sizes: np.ndarray, values: np.ndarray) -> None:
    axes.plot(sizes, values, "C0o", markersize=2 if len(sizes) > 50 else 4, label="measured")
