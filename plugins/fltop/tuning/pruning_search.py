"""The search for the cheapest pruning and beam whose WER is within a margin of the unpruned WER.

Each option has a grid of values, from wide to narrow, and a point is one index into each grid. The
search widens its initial point while the WER exceeds the margin. It then narrows one option at a
time while the whole confidence interval is within the margin. It never skips a value that fails,
because a narrower one could then pass only by chance.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

from fltop.decoder.decoder import Decoder
from fltop.evaluation.bootstrap import MIN_UTTERANCES
from fltop.tuning.dev_set import DevSet, Options, Trial

_Point = tuple[int, ...]

_MIN_COST_REDUCTION = 0.05  # A smaller relative saving does not justify the risk of a step.
# The margin, as a number of errors on the dev set, that is needed to narrow at all, and to keep the
# last step. A degradation with an expected count below three errors may not be observed.
MIN_ERRORS_TO_NARROW, _MIN_ERRORS_TO_KEEP_LAST_STEP = 3, 10


class ParameterGrid(NamedTuple):
    wide_values: list[Any]  # From the unpruned value to the initial one, which suits most models.
    narrow_values: list[Any]


def compute_initial_beam_size(lm_weight: float) -> int:
    """Return a cheap beam size at which search errors do not hide the gain of `lm_weight`."""
    return 100 if lm_weight > 2 else 50


def build_grids(reference_beam: int, lm_weight: float) -> dict[str, ParameterGrid]:
    def scale_thresholds(*thresholds: float) -> list[float]:
        # A larger LM weight spreads the hypotheses' scores further apart.
        return [round(max(1.0, lm_weight / 2) * threshold, 1) for threshold in thresholds]

    initial_size = compute_initial_beam_size(lm_weight)
    sizes = [size for size in (500, 200, 100, 50, 30, 20, 10, 5) if size < reference_beam]
    return {
        "top_n": ParameterGrid([None, 128, 64, 32, 16, 8], [6, 4, 3, 2]),
        "relative_threshold": ParameterGrid(
            [0, 1e-6, 1e-5, 1e-4, 3e-4, 1e-3], [3e-3, 7e-3, 0.02, 0.05]
        ),
        "beam_size": ParameterGrid(
            [reference_beam, *(size for size in sizes if size >= initial_size)],
            [size for size in sizes if size < initial_size],
        ),
        "beam_threshold": ParameterGrid(
            scale_thresholds(25, 20), scale_thresholds(15, 12, 10, 8, 6)
        ),
    }


class PruningSearch:
    """Searches `grids` on `dev`. Options in `fixed` keep their values, except in `reference`."""

    def __init__(
        self, dev: DevSet, decoder: Decoder, grids: dict[str, ParameterGrid], fixed: Options
    ) -> None:
        self._dev, self._decoder = dev, decoder
        self._values = {
            name: [fixed[name]] if name in fixed else grid.wide_values + grid.narrow_values
            for name, grid in grids.items()
        }
        self._initial = tuple(
            0 if name in fixed else len(grid.wide_values) - 1 for name, grid in grids.items()
        )
        self._costs: dict[_Point, float] = {}
        self.trials: dict[_Point, Trial] = {}
        self.reference = dev.run_trial(
            decoder, {name: grid.wide_values[0] for name, grid in grids.items()}
        )
        if not fixed.keys() & grids.keys():
            self.trials[(0,) * len(grids)] = self.reference

    def select_trial(self, margin: float) -> Trial:
        """Return the cheapest trial that is reliably within `margin` WER points of `reference`."""
        start = self._initial
        while any(start) and self._get_trial(start).wer > self.reference.wer + margin:
            start = tuple(max(index - 1, 0) for index in start)
        margin_in_errors = margin * self._dev.word_counts.sum() / 100
        if (
            margin_in_errors < MIN_ERRORS_TO_NARROW
            or len(self._dev.references) < MIN_UTTERANCES
            or not self._is_within_margin(start, margin)
        ):
            return self._get_trial(start)
        narrowest = start
        while neighbors := list(self._find_cheaper_neighbors(narrowest, margin)):
            narrowest = min(neighbors, key=self._get_cost)
        if margin_in_errors >= _MIN_ERRORS_TO_KEEP_LAST_STEP:
            return self._get_trial(narrowest)
        # The last values were selected because they passed, so their WER is biased downwards.
        wider = tuple(map(max, start, (index - 1 for index in narrowest)))
        return self._get_trial(wider if self._is_within_margin(wider, margin) else start)

    def _find_cheaper_neighbors(self, point: _Point, margin: float) -> Iterator[_Point]:
        """Narrow each option of `point` until it is cheaper, unless `margin` is exceeded first."""
        for axis, values in enumerate(self._values.values()):
            for index in range(point[axis] + 1, len(values)):
                neighbor = (*point[:axis], index, *point[axis + 1 :])
                if not self._is_within_margin(neighbor, margin):
                    break
                if self._get_cost(neighbor) < (1 - _MIN_COST_REDUCTION) * self._get_cost(point):
                    yield neighbor
                    break

    def _is_within_margin(self, point: _Point, margin: float) -> bool:
        return self._get_trial(point).compute_wer_difference(self.reference).high <= margin

    def _get_trial(self, point: _Point) -> Trial:
        if point not in self.trials:
            options = {
                name: values[index]
                for (name, values), index in zip(self._values.items(), point, strict=True)
            }
            self.trials[point] = self._dev.run_trial(self._decoder, options)
        return self.trials[point]

    def _get_cost(self, point: _Point) -> float:
        if point not in self._costs:
            self._costs[point] = self._dev.estimate_cost(
                self._decoder, self._get_trial(point).options
            )
        return self._costs[point]
