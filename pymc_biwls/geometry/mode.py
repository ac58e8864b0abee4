"""Climb to a mode of the posterior by IWLS with a line search.

With effects, the search is on the whitened density, whose Jacobian integrates them out roughly: it
finds the scales' marginal mode, where the joint mode would be at zero.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pymc_biwls.geometry.curvature import Curvature
from pymc_biwls.geometry.fitting import LONGEST_LEAF_STEP, fit_metric
from pymc_biwls.geometry.metric import Metric
from pymc_biwls.geometry.scouting import scouted
from pymc_biwls.geometry.whitening import Point, Whitened

_MAX_ITERATIONS = 100
_HELD_STEPS = 4  # each leaves a tenth of the way, if the metric is right to a tenth
_FIT_WORK, _ON_A_RIDGE = 2e7, 50  # the work, and the most passes, that cost about a new metric
_SPIKE = 10.0  # a fall in log evidence that Laplace's error does not explain
_BULK_MARGIN = 10.0  # a draw lies its dimension plus this below the mode about once in 100,000


class Mode(NamedTuple):
    coordinates: np.ndarray
    metric: Metric
    height: float
    """The log density of the point's u, less the head's constant Jacobian."""
    last_move: np.ndarray
    is_summit: bool
    """False if the climb was cut short."""

    @property
    def log_evidence(self) -> float:
        """Laplace's estimate of the mass around the point, up to a constant."""
        return self.height + self.metric.root.log_determinant


def climb(
    curvature: Curvature,
    start: np.ndarray,
    *,
    held: np.ndarray | None = None,
    iterations: int = _MAX_ITERATIONS,
    tolerance: float | None = None,
    known: Callable[[Mode], Mode | None] = lambda here: None,
) -> Mode:
    """Climb from `start`, at which the density is finite, leaving the `held` coordinates alone.

    `tolerance` is the squared length, in posterior sds, of a step too short to take.
    The climb ends early at a point for which `known` gives a mode, and returns that.
    """
    structure, coordinates = curvature.structure, start
    if tolerance is None:
        tolerance = 0.01 if structure.is_linear else 0.1
        if len(structure.drivers) and len(structure.head) < structure.size:
            tolerance = 0.5 + 1e-3 * structure.size
    best, last_move, fallen = None, np.zeros(structure.size), -np.inf
    for _ in range(iterations):
        try:
            whitened = Whitened(curvature.density, fit_metric(curvature, [coordinates], held))
        except FloatingPointError:
            if best is None or fallen == -np.inf:
                raise
            return best._replace(is_summit=True)  # it fell on into a spike, as below
        here = whitened.through(coordinates)
        step = here.gradient
        moved = None if step @ step < tolerance else _line_search(whitened, here)
        if moved and not structure.is_linear:  # a curved ridge takes many steps under any metric
            moved = scouted(
                whitened, moved, int(min(_FIT_WORK / curvature.density.work, _ON_A_RIDGE))
            )
        mode = Mode(coordinates, whitened.metric, here.height, last_move, is_summit=moved is None)
        best = max(best or mode, mode, key=lambda found: found.log_evidence)
        # A density with no mode, as in a funnel, or under more coefficients than rows and an
        # unknown sigma, draws the search into a spike that holds no mass. Laplace's evidence tells.
        is_low = mode.log_evidence < best.log_evidence - _SPIKE
        if is_low and (moved is None or mode.log_evidence < fallen):
            return best._replace(is_summit=True)
        if moved is None:
            break
        fallen = mode.log_evidence if is_low else -np.inf
        coordinates, last_move = moved.coordinates, moved.coordinates - coordinates
        if reached := known(mode._replace(coordinates=coordinates)):
            return reached
    if step @ step < 1:
        return mode._replace(metric=mode.metric.moved(step[: len(structure.head)]))
    return mode._replace(coordinates=coordinates)


def ascend(whitened: Whitened, start: np.ndarray, tolerance: float) -> Point:
    """A few steps under one metric, for where another would cost several passes."""
    here = whitened.through(start)
    for _ in range(_HELD_STEPS if here.height > -np.inf else 0):
        if here.gradient @ here.gradient < tolerance or not (moved := _line_search(whitened, here)):
            break
        here = moved
    return here


def dispersed_start(whitened: Whitened, mode: Mode, rng: np.random.Generator) -> np.ndarray:
    """A point spread wider than the posterior, for R-hat's sake, but not past a wall."""
    u = rng.standard_normal(len(mode.coordinates))
    u[: len(mode.metric.offset)] *= 1.5
    summit = whitened.through(mode.coordinates).height
    for _ in range(20):
        point = whitened.at(u)
        if point.height > summit - u @ u - 5 and whitened.density.is_within_reach():
            return point.coordinates
        u *= 0.7
    return mode.coordinates


def within_reach(whitened: Whitened, mode: Mode, point: np.ndarray) -> np.ndarray:
    """`point`, or if it is far out in a tail, where the way from it to `mode` enters the bulk.

    Out there the held weights are so wrong that a chain would reject every proposal.
    """
    lowest = whitened.through(mode.coordinates).height - len(point) - _BULK_MARGIN
    for _ in range(10 * _MAX_ITERATIONS):
        if whitened.through(point).height > lowest:
            return point
        point = mode.coordinates + 0.7 * (point - mode.coordinates)
    return mode.coordinates


def _line_search(whitened: Whitened, here: Point) -> Point | None:
    """The best point among some multiples of the IWLS step, if any is an improvement."""
    structure, step, height = whitened.density.structure, here.gradient, here.height
    reach = abs(whitened.metric.root.colour(step[: len(structure.head)]))
    reach = reach[np.searchsorted(structure.head, structure.drivers)]
    longest = LONGEST_LEAF_STEP / reach.max(initial=1e-9)
    length = min(1.0, longest)
    for _ in range(60):
        if (best := whitened.at(here.u + length * step)).height > height:
            break
        length /= 2
    else:
        return None
    # A quadratic gains half of its slope: much more means the step was short, much less too long.
    share = (best.height - height) / (length * step @ step)
    ratio = 2.0 if share > 0.6 else 0.5
    while not 0.3 < share <= 0.6 and (length := length * ratio) <= longest and length < 1e6:
        if not (trial := whitened.at(here.u + length * step)).height > best.height:
            break
        best = trial
    return best if best.height - height > 1e-13 * abs(height) else None
