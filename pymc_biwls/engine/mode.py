"""Find the centre of the posterior by IWLS with a line search.

With effects, the search is on the whitened density, whose Jacobian integrates them out roughly: it
finds the scales' marginal mode, where the joint mode would be at zero.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pymc_biwls.engine.curvature import Curvature, working_model
from pymc_biwls.engine.fitting import fit_metric
from pymc_biwls.engine.metric import Metric
from pymc_biwls.engine.propriety import check_proper, check_resolved, flat_coordinates
from pymc_biwls.engine.target import Target
from pymc_biwls.errors import InvalidDataError

_MAX_ITERATIONS = 100
_LONGEST_LEAF_STEP = 2.0  # leaves are mostly exponentials, whose linearisation holds no further


class Mode(NamedTuple):
    coordinates: np.ndarray
    metric: Metric
    log_evidence: float
    """Laplace's estimate of the mass around the point, up to a constant."""


def find_mode(target: Target, curvature: Curvature, starts: list[np.ndarray]) -> Mode:
    """Search from the best of `starts`; raises if the posterior proves to be improper."""
    structure = target.structure
    heights = [target.at(start) for start in starts]
    if max(heights) == -np.inf:
        raise InvalidDataError(
            "The log density or its gradient is not finite at the model's initial point or near "
            "it. Run model.debug(), and give the variables at fault an initval."
        )
    coordinates = starts[int(np.argmax(heights))]
    flat = flat_coordinates(structure)
    # A step of a tenth of an sd is close enough, but only a tight search exposes an improper one.
    tolerance = 1e-9 if flat.any() else 0.01 if structure.is_linear else 0.1
    if len(structure.drivers):
        tolerance = max(tolerance, 0.5 + 1e-3 * structure.size)
    visited: list[Mode] = []
    last_move = np.zeros(structure.size)
    for _ in range(_MAX_ITERATIONS):
        metric = fit_metric(structure, curvature, working_model(target, [coordinates]))
        target.use(metric)
        height = target.at(coordinates)
        mode = Mode(coordinates, metric, height + np.log(np.diagonal(metric.root)).sum())
        visited = [max([*visited, mode], key=lambda found: found.log_evidence)]
        target.whiten_head()
        u, step = target.point.u.copy(), target.point.gradient.copy()
        if step @ step < tolerance or (moved := _line_search(target, u, step, height)) is None:
            break
        coordinates, last_move = moved, moved - coordinates
    if flat.any():
        check_proper(target, coordinates, last_move)
    # A density with no mode, as under more coefficients than rows and an unknown sigma, draws the
    # search into a spike that holds no mass. Laplace's evidence tells.
    if mode.log_evidence < visited[0].log_evidence - 10:
        return visited[0]
    if step @ step < 1e9:  # far from the mode, huge weights mean nothing
        check_resolved(structure, mode.coordinates, mode.metric.root)
    if step @ step < 1:
        offset = mode.metric.offset + mode.metric.root @ step[: len(structure.head)]
        return mode._replace(metric=replace(mode.metric, offset=offset))
    return mode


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
