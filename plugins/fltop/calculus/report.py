"""`Advice` as a text report, or as a dict for JSON. Both are ASCII, for any terminal."""

from typing import Any

from fltop.calculus.advice import Advice
from fltop.calculus.cost import COST_TOLERANCE, Choice

_COMMON_SIZES = (300, 500, 5000)  # The table always shows these, for comparison.


def format_report(advice: Advice, *, details: bool = False) -> str:
    """Format `advice`. `details` adds the fit, the other scaling and the random weights."""
    corpus, choice = advice.corpus, advice.choice
    alignment = "CTC alignment was not checked; that needs a lhotse manifest and --frame-rate."
    if corpus.short_utterances is not None:
        alignment = (
            "Unalignable is the share of utterances too short for CTC at "
            f"{corpus.short_utterances.frame_rate:g} frames a second."
        )
    return f"""\
Read {corpus.num_utterances:,} utterances ({corpus.num_transcripts:,} distinct) and \
{corpus.num_words:,} words ({corpus.num_distinct_words:,} distinct).
Measured {len(advice.curve.sizes):,} {advice.model_type} vocabulary sizes.

{_format_size_table(advice)}

Imbalance is how much more often the five commonest tokens occur than the five rarest.
Cost is a weighted sum of the size, the imbalance and the tokens in the text; lower is better.
The cost is within {COST_TOLERANCE:.0%} of its lowest from size {choice.band[0]} to \
{choice.band[1]}.
{alignment}
{_format_details(advice) if details else ""}
Recommended: {choice.size} ({choice.reason})"""


def serialize_advice(advice: Advice) -> dict[str, Any]:
    corpus, curve, spread = advice.corpus, advice.curve, advice.spread
    return {
        **_serialize_choice(advice.choice),
        "model_type": advice.model_type,
        "frame_rate": corpus.short_utterances.frame_rate if corpus.short_utterances else None,
        "warnings": advice.warnings,
        "other_scaling": _serialize_choice(advice.other_choice),
        "random_weights": {
            "draws": spread.draws,
            "seed": spread.seed,
            "percentiles": spread.percentiles,
            "edge_share": spread.edge_fraction,
        },
        "corpus": {
            "utterances": corpus.num_utterances,
            "distinct_transcripts": corpus.num_transcripts,
            "words": corpus.num_words,
            "distinct_words": corpus.num_distinct_words,
            "characters": corpus.num_characters,
            "distinct_characters": len(corpus.character_counts),
        },
        "curve": {
            "size": curve.sizes.tolist(),
            "delta": curve.delta.tolist(),
            "theta": curve.theta.tolist(),
            "cost": advice.choice.solution.cost.evaluate_curve(curve).tolist(),
            "unalignable": None if curve.unalignable is None else curve.unalignable.tolist(),
        },
    }


def _serialize_choice(choice: Choice) -> dict[str, Any]:
    solution = choice.solution
    optimum = solution.find_optimum()
    return {
        "recommended": choice.size,
        "basis": choice.basis,
        "reason": choice.reason,
        "band": choice.band,
        "measured_minimum": choice.measured_minimum,
        "stationary_point": optimum,
        "second_derivative": (
            None if optimum is None else float(solution.compute_curvature(optimum))
        ),
        "scaling": solution.cost.scaling,
        "weights": solution.cost.weights,
        "fit": {
            "form": solution.form,
            "window": solution.window,
            "r_squared": {"delta": solution.delta.r_squared, "theta": solution.theta.r_squared},
        },
    }


def _format_size_table(advice: Advice) -> str:
    curve, choice = advice.curve, advice.choice
    costs = choice.solution.cost.evaluate_curve(curve)
    sizes = [curve.sizes[0], *choice.band, choice.measured_minimum, choice.size, *_COMMON_SIZES]
    indices = sorted({curve.find_nearest_index(size) for size in sizes})
    columns = [
        ["size", *(f"> {n}" if n == choice.size else str(n) for n in curve.sizes[indices])],
        ["imbalance", *(f"{delta:,.1f}" for delta in curve.delta[indices])],
        ["tokens", *(f"{theta:,}" for theta in curve.theta[indices])],
        ["tokens/word", *(f"{x:.2f}" for x in curve.theta[indices] / advice.corpus.num_words)],
        ["cost", *(f"{cost:#.5g}".rstrip(".") for cost in costs[indices])],
    ]
    if curve.unalignable is not None:
        columns.append(["unalignable", *(f"{x:.3%}" for x in curve.unalignable[indices])])
    return _format_columns(columns)


def _format_details(advice: Advice) -> str:
    primary, other = _describe_choice(advice.choice), _describe_choice(advice.other_choice)
    spread, percentiles = advice.spread, ""
    if spread.percentiles:
        percentiles = (
            "\nIn the rest its median is {1}, and it is from {0} to {2} nine times in ten."
        )
    return f"""
{_format_columns([list(primary), list(primary.values()), list(other.values())])}

A scaling is one paper's choice of units for the terms of the cost. The first one decides.
The fitted minimum is the size at which a smooth curve through the costs is lowest.
R2 is the share of the variance that such a curve explains; 1 is a perfect fit.
Of {spread.draws} random weightings, {spread.edge_fraction:.0%} have no fitted minimum.\
{percentiles.format(*spread.percentiles.values())}
"""


def _describe_choice(choice: Choice) -> dict[str, str]:
    solution, optimum = choice.solution, choice.solution.find_optimum()
    return {
        "scaling": solution.cost.scaling,
        "sizes fitted": "{}-{}".format(*solution.window),
        "R2 of imbalance": f"{solution.delta.r_squared:.3f}",
        "R2 of tokens": f"{solution.theta.r_squared:.3f}",
        "fitted minimum": "none" if optimum is None else f"{optimum:.1f}",
        "measured minimum": str(choice.measured_minimum),
        f"sizes within {COST_TOLERANCE:.0%}": "{}-{}".format(*choice.band),
        "result": f"{choice.size}{' (edge of the range)' if choice.basis == 'edge' else ''}",
    }


def _format_columns(columns: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in columns]
    return "\n".join("  ".join(map(str.rjust, row, widths)) for row in zip(*columns, strict=True))
