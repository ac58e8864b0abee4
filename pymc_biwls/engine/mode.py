"""Climb to a mode of the posterior by IWLS with a line search.

With effects, the search is on the whitened density, whose Jacobian integrates them out roughly: it
finds the scales' marginal mode, where the joint mode would be at zero.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pymc_biwls.engine.curvature import Curvature, working_model
from pymc_biwls.engine.fitting import fit_metric
from pymc_biwls.engine.metric import Metric
from pymc_biwls.engine.target import Target

_MAX_ITERATIONS = 100
_LONGEST_LEAF_STEP = 2.0  # leaves are mostly exponentials, whose linearisation holds no further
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
        return self.height + self.metric.log_determinant


def climb(
    target: Target,
    curvature: Curvature,
    start: np.ndarray,
    *,
    held: np.ndarray | None = None,
    iterations: int = _MAX_ITERATIONS,
    tolerance: float | None = None,
) -> Mode:
    """Climb from `start`, at which the density is finite, leaving the `held` coordinates alone.

    `tolerance` is the squared length, in posterior sds, of a step too short to take.
    """
    structure, coordinates = target.structure, start
    if tolerance is None:
        tolerance = 0.01 if structure.is_linear else 0.1
        if len(structure.drivers) and len(structure.head) < structure.size:
            tolerance = 0.5 + 1e-3 * structure.size
    visited: list[Mode] = []
    last_move = np.zeros(structure.size)
    for _ in range(iterations):
        metric = fit_metric(structure, curvature, working_model(target, [coordinates]), held)
        target.use(metric)
        height = target.at(coordinates)
        target.whiten_head()
        u, step = target.point.u.copy(), target.point.gradient.copy()
        moved = None if step @ step < tolerance else _line_search(target, u, step, height)
        mode = Mode(coordinates, metric, height, last_move, is_summit=moved is None)
        visited = [max([*visited, mode], key=lambda found: found.log_evidence)]
        # A density with no mode, as in a funnel, or under more coefficients than rows and an
        # unknown sigma, draws the search into a spike that holds no mass. Laplace's evidence tells.
        if mode.log_evidence < visited[0].log_evidence - _SPIKE:
            return visited[0]._replace(is_summit=True)
        if moved is None:
            break
        coordinates, last_move = moved, moved - coordinates
    if step @ step < 1:
        offset = mode.metric.offset + mode.metric.root @ step[: len(structure.head)]
        return mode._replace(metric=replace(mode.metric, offset=offset))
    return mode._replace(coordinates=coordinates)


def dispersed_start(target: Target, mode: Mode, rng: np.random.Generator) -> np.ndarray:
    """A point spread wider than the posterior, for R-hat's sake, but not past a wall."""
    target.use(mode.metric)
    u = rng.standard_normal(target.structure.size)
    u[: len(target.structure.head)] *= 1.5
    summit = target.at(mode.coordinates)
    for _ in range(20):
        if target.at_whitened(u) > summit - u @ u - 5:
            return target.point.coordinates.copy()
        u *= 0.7
    return mode.coordinates


def within_reach(target: Target, mode: Mode, point: np.ndarray) -> np.ndarray:
    """`point`, or if it is far out in a tail, where the way from it to `mode` enters the bulk.

    Out there the held weights are so wrong that a chain would reject every proposal.
    """
    lowest = target.at(mode.coordinates) - target.structure.size - _BULK_MARGIN
    for _ in range(10 * _MAX_ITERATIONS):
        if target.at(point) > lowest:
            return point
        point = mode.coordinates + 0.7 * (point - mode.coordinates)
    return mode.coordinates


def _line_search(
    target: Target, u: np.ndarray, step: np.ndarray, height: float
) -> np.ndarray | None:
    """The best point among some multiples of the IWLS step, if any is an improvement."""
    structure, head = target.structure, len(target.structure.head)
    reach = np.abs(target.metric.root @ step[:head])[np.isin(structure.head, structure.drivers)]
    longest = _LONGEST_LEAF_STEP / max(reach.max(initial=0), 1e-9)
    length, predicted = min(1.0, longest), step @ step
    for _ in range(60):
        if (best := target.at_whitened(u + length * step)) > height:
            break
        length /= 2
    else:
        return None
    coordinates = target.point.coordinates.copy()
    # A quadratic gains half of `predicted`: much more means the step was short, much less too long.
    share = (best - height) / (length * predicted)
    ratio = 2.0 if share > 0.6 else 0.5
    while not 0.3 < share <= 0.6 and (length := length * ratio) <= longest and length < 1e6:
        if not (trial := target.at_whitened(u + length * step)) > best:
            break
        best, coordinates = trial, target.point.coordinates.copy()
    return coordinates if best - height > 1e-13 * abs(height) else None
