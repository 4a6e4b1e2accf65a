"""The fits, the root and the choice, on curves with analytic solutions."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fltop.calculus import Corpus, Cost, Curve, Fit, Utterance, choose, solve, spread
from fltop.calculus.cost import CostTerms

SIZES = np.arange(30, 1001)
UNIT_COST = Cost(
    "paper1", weights=CostTerms(1, 1, 1), offsets=CostTerms(0, 0, 0), scales=CostTerms(1, 1, 1)
)


def make_convex_curve(minimum, sizes=SIZES):
    """Return a curve whose cost, n + minimum²·(exp(1/n) - 1), is lowest at `minimum` + 0.5."""
    return Curve(sizes, np.zeros(len(sizes)), minimum**2 * np.expm1(1 / sizes))


def solve_and_choose(curve):
    return choose(curve, solve(curve, UNIT_COST))


@given(st.floats(-1, 1), st.floats(-1e3, 1e3), st.floats(-1e5, 1e5), st.floats(1e6, 1e9))
def test_poly_exp_fit_recovers_the_function_and_its_derivatives(p2, p1, p0, p3):
    def evaluate_exact(n):
        return p2 * n**2 + p1 * n + p0 + p3 * np.exp(1 / n)

    fit = Fit.from_points(SIZES, evaluate_exact(SIZES))
    n = np.array([30.5, 61, 800])
    assert fit.r_squared == pytest.approx(1)
    np.testing.assert_allclose(fit(n), evaluate_exact(n), atol=1e-3)
    np.testing.assert_allclose(
        fit.compute_slope(n), evaluate_exact(n + 1e-9j).imag / 1e-9, atol=1e-3
    )
    np.testing.assert_allclose(
        fit.compute_curvature(n), fit.compute_slope(n + 1e-9j).imag / 1e-9, atol=1e-6
    )


def test_quadratic_fit_matches_numpy_polyfit():
    values = 1e6 / np.sqrt(SIZES)
    fit, expected = (
        Fit.from_points(SIZES, values, "quadratic"),
        np.polyval(np.polyfit(SIZES, values, 2), SIZES),
    )
    np.testing.assert_allclose(fit(SIZES), expected)
    assert fit.r_squared == pytest.approx(np.corrcoef(values, expected)[0, 1] ** 2)


def test_fit_rejects_too_few_points():
    with pytest.raises(ValueError, match="at least 5 sizes"):
        Fit.from_points(SIZES[:4], SIZES[:4])


def test_cost_matches_the_formula_of_each_scaling(texts):
    corpus = Corpus.from_utterances(map(Utterance, texts))
    text = "".join(f" {line}" for line in texts)
    w_u, c, c_u = len(set(text.split())), len(text), len(set(text))
    f_c = max(map(text.count, set(text)))
    paper1, paper2 = (
        Cost.from_corpus(corpus, scaling, (2, 3, 5)) for scaling in ("paper1", "paper2")
    )
    assert paper1(70, 9, 4e4) == pytest.approx(0.2 * 70 + 0.3 * 8 + 0.5 * (4e4 / w_u - 1))
    assert paper2(70, 9, 4e4) == pytest.approx(
        0.2 * (70 - c_u) / (w_u - c_u) + 0.3 * 9 / f_c + 0.5 * 4e4 / c
    )


@given(st.integers(35, 900))
def test_choose_selects_the_stationary_point_of_a_smooth_cost(minimum):
    curve = make_convex_curve(minimum)
    choice = solve_and_choose(curve)
    assert choice.basis == "stationary point"
    assert choice.solution.find_optimum() == pytest.approx(minimum + 0.5, abs=0.01)
    costs = UNIT_COST.evaluate_curve(curve)
    assert choice.band == tuple(SIZES[costs <= 1.02 * costs.min()][[0, -1]])


def test_find_optimum_ignores_a_root_that_is_a_maximum():
    concave_curve = Curve(SIZES, np.zeros(len(SIZES)), 1e6 - (SIZES - 400.0) ** 2)
    solution = solve(concave_curve, UNIT_COST, "quadratic", window=(30, 1000))
    assert solution.find_roots() == [pytest.approx(400.5)]
    assert solution.find_optimum() is None


@pytest.mark.parametrize(("minimum", "edge"), [(10, 30), (3000, 1000)])
def test_choose_reports_the_edge_for_a_minimum_out_of_range(minimum, edge):
    choice = solve_and_choose(make_convex_curve(minimum))
    assert (choice.size, choice.basis, choice.solution.find_optimum()) == (edge, "edge", None)


@pytest.mark.parametrize(
    ("dip", "basis"), [(0.015, "stationary point"), (0.025, "measured minimum")]
)
def test_choose_selects_the_stationary_point_only_within_two_percent(dip, basis):
    curve = make_convex_curve(100)
    costs = UNIT_COST.evaluate_curve(curve)
    curve.delta[SIZES == 120] = costs.min() / (1 + dip) - costs[SIZES == 120]
    choice = solve_and_choose(curve)
    assert (choice.basis, choice.measured_minimum) == (basis, 120)
    assert choice.size == (120 if dip > 0.02 else round(choice.solution.find_optimum()))


def test_choose_skips_an_unmeasured_stationary_point():
    choice = solve_and_choose(make_convex_curve(100, np.array([30, 50, 70, 90, 130, 200, 400])))
    assert choice.size == 90
    assert 70 < choice.band[0] < 90 < choice.band[1] < 130
    assert "was not measured" in choice.reason


def test_choose_allows_at_most_one_unalignable_utterance_in_a_thousand():
    choice = solve_and_choose(
        replace(make_convex_curve(100), unalignable=np.where(SIZES < 150, 0.0011, 0.001))
    )
    assert (choice.size, choice.basis) == (150, "alignment")
    with pytest.raises(ValueError, match="no size up to 1000 can align"):
        solve_and_choose(replace(make_convex_curve(100), unalignable=np.full(len(SIZES), 0.0011)))


def test_spread_matches_the_analytic_optima_of_the_seeded_weights():
    result = spread(make_convex_curve(100), UNIT_COST, draws=100, seed=3)
    size_weight, _, theta_weight = np.random.default_rng(3).dirichlet(np.ones(3), 100).T
    expected = 100 * np.sqrt(theta_weight / size_weight) + 0.5
    in_range = (expected > 30) & (expected < 1000)
    np.testing.assert_allclose(result.optima, expected[in_range], atol=0.02)
    assert result.edge_fraction == pytest.approx(1 - in_range.mean())
    assert result.edge_fraction > 0
