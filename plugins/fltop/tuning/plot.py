"""Plots of the results of `tune` and `study`."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from fltop.tuning import Study, Trial, Tuning, Weights
from fltop.tuning.analysis import PAPER_TOP_N

DECIMAL_FORMATTER = FuncFormatter(lambda value, _: f"{value:g}")


def draw_weights(weights: Weights, word_count: int) -> Figure:
    """Plot the WER over the evaluated `weights`, for a dev set of `word_count` reference words."""
    figure = Figure(figsize=(7, 5), layout="constrained")
    axes = figure.subplots()
    errors = {point: counts.sum() for point, counts in weights.errors_by_weights.items()}
    # Where points differ only in unk_score, the best one is drawn last, and so covers the others.
    points = sorted(errors, key=errors.__getitem__, reverse=True)
    lm_weights, word_scores, *unk_scores = np.array(points).T
    wers = 100 * np.array([errors[point] for point in points]) / word_count
    wer = 100 * weights.errors.sum() / word_count
    if np.ptp(lm_weights):
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter(DECIMAL_FORMATTER)
        x_values, selected_x, x_label = lm_weights, weights.lm_weight, "LM weight"
    elif np.ptp(word_scores):
        x_values, selected_x, x_label = word_scores, weights.word_score, "word score"
    else:
        x_values, selected_x, x_label = unk_scores[0], weights.selected[2], "unknown-word score"
    if np.ptp(lm_weights) and np.ptp(word_scores):
        # Clip the color scale, so that outliers do not hide the differences near the minimum.
        markers = axes.scatter(
            lm_weights, word_scores, 150, wers, cmap="viridis_r", vmax=np.percentile(wers, 80)
        )
        figure.colorbar(markers, label="WER, %", extend="max")
        selected_y, y_label = weights.word_score, "word score"
    else:
        axes.plot(np.sort(x_values), wers[x_values.argsort()], "o" if unk_scores else "o-")
        selected_y, y_label = wer, "WER, %"
    axes.set(xlabel=x_label, ylabel=y_label)
    axes.plot(selected_x, selected_y, "C3*", ms=15, mec="w", label=f"selected, WER {wer:.2f}")
    figure.legend(loc="outside upper center")
    return figure


def draw_speed(tuning: Tuning) -> Figure:
    figure = Figure(figsize=(7, 5), layout="constrained")
    axes, reference = figure.subplots(), tuning.reference
    other_trials = [trial for trial in tuning.trials if trial not in (reference, tuning.selected)]
    for trials, label, marker, size, alpha in [
        (other_trials, "other trials", "C0o", 6, 0.35),
        ([reference], "unpruned", "ks", 7, 1),
        ([tuning.selected], "selected", "C3*", 15, 1),
    ]:
        if trials:
            differences, lows, highs = np.array(
                [trial.compute_wer_difference(reference) for trial in trials]
            ).T
            axes.errorbar(
                [trial.microseconds for trial in trials],
                reference.wer + differences,
                np.maximum([differences - lows, highs - differences], 0),
                fmt=marker,
                ms=size,
                alpha=alpha,
                label=label,
            )
    axes.axhline(reference.wer + tuning.margin, color="C1", linestyle="--", label="margin")
    axes.set(
        xscale="log",
        xlabel="CPU µs per frame",
        ylabel="WER, %; bars: 95% interval against unpruned",
    )
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter(DECIMAL_FORMATTER)
    axes.xaxis.set_minor_formatter(NullFormatter())
    figure.legend(loc="outside upper center", ncols=4)
    return figure


def draw_study(study: Study, title: str = "") -> Figure:
    figure = Figure(figsize=(12, 6.8), layout="constrained")
    figure.suptitle(title)
    panels = figure.subplot_mosaic([["rank", "n", "r"], ["mean", "beam", "beam"]])
    ranks, counts = np.arange(1, len(study.rank_counts) + 1), study.rank_counts
    panels["rank"].loglog(ranks[counts > 0], 100 * counts[counts > 0] / counts.sum(), "o")
    panels["rank"].set(title="Rank of the best path's token", xlabel="rank", ylabel="% of frames")
    panels["mean"].loglog(ranks, study.mean_probabilities, ".-")
    panels["mean"].set(title="Token probability by rank", xlabel="rank", ylabel="mean probability")
    panels["rank"].sharex(panels["mean"])

    top_ns = [trial.options["top_n"] or len(ranks) for trial in study.by_top_n]
    _draw_sweep(panels["n"], top_ns, study.by_top_n)
    panels["n"].set(title="N, with R = 0", xlabel="N")
    thresholds = [trial.options["relative_threshold"] for trial in study.by_threshold]
    _draw_sweep(panels["r"], thresholds, study.by_threshold)
    panels["r"].set(title=f"R, with N = {PAPER_TOP_N}", xlabel="R")
    for name in "rank", "mean", "n":
        panels[name].xaxis.set_major_formatter(DECIMAL_FORMATTER)

    for name, sizes in study.hypotheses.items():
        cdf = 100 * np.bincount(sizes).cumsum() / len(sizes)
        panels["beam"].step(
            np.arange(len(cdf)), cdf, where="post", label=f"{name}, mean {sizes.mean():.0f}"
        )
    panels["beam"].set(
        title="Hypotheses per frame", xlabel="hypotheses", ylabel="cumulative % of frames"
    )
    panels["beam"].legend(loc="lower right")
    return figure


def _draw_sweep(axes: Axes, values: list[float], trials: list[Trial]) -> None:
    axes.semilogx(values, [trial.wer for trial in trials], "C0o-")
    axes.set_ylabel("WER, %", color="C0")
    time_axes = axes.twinx()
    time_axes.loglog(values, [trial.microseconds for trial in trials], "C1s--", markersize=4)
    time_axes.set_ylabel("CPU µs per frame", color="C1")
    time_axes.yaxis.set_major_formatter(DECIMAL_FORMATTER)
    time_axes.yaxis.set_minor_formatter(NullFormatter())
