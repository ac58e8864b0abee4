"""Places from which a climb may reach another mode than the one in hand."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import cycle
from typing import NamedTuple

import numpy as np

from pymc_biwls.design import Design
from pymc_biwls.engine.curvature import Curvature, dense
from pymc_biwls.engine.mode import Mode, climb
from pymc_biwls.engine.target import Target
from pymc_biwls.structure import Likelihood, Structure

_FEW_SCALES = 4  # more in one variable are local scales, whose shallow valleys a chain crosses
_HOPELESS = 50.0  # a scan stops this far below the mode: a heavy tail's valley is never so deep
_DISPERSION_SHIFT = 7.0  # in the log: enough for the data to overrule the priors, or to yield
_OUT_OF_REACH = 20.0  # sds, from which a chain fitted to the peak seldom visits a tail
_LIFTED = 0.25  # in log density, which a tail that the data leave alone never gains
_PRIOR_GRID = np.sort(np.outer([-1, 1], np.geomspace(0.1, 1e9, 100)).ravel())  # in posterior sds


def is_unsure(likelihood: Likelihood) -> bool:
    """Whether the likelihood may have several peaks in what varies from row to row."""
    concave, is_shared = likelihood.family.concave_in, likelihood.design.is_shared
    return not concave or not all(flag for k, flag in enumerate(is_shared) if k >= concave)


def with_rows(target: Target, rows: list[np.ndarray | None]) -> Target:
    """The target in which some rows of each likelihood stand for all of them."""
    likelihoods = [
        x if chosen is None else x._replace(design=x.design.take(chosen))
        for x, chosen in zip(target.structure.likelihoods, rows, strict=True)
    ]
    return target.with_structure(replace(target.structure, likelihoods=likelihoods))


def _local_scales(structure: Structure) -> np.ndarray:
    mask = np.zeros(structure.size, dtype=bool)
    mask[structure.drivers] = structure.has_scales
    for block in structure.blocks.values():
        mask[block.span] &= np.prod(block.shape) > _FEW_SCALES
    return mask


def dispersions(target: Target, curvature: Curvature, mode: Mode) -> np.ndarray:
    """The head coordinates that enter no predictor but those that all rows share, as sigma's."""
    structure, is_shared = target.structure, []
    for _, family, design in structure.likelihoods:
        flags = [flag and k >= max(family.concave_in, 1) for k, flag in enumerate(design.is_shared)]
        is_shared += [
            np.repeat(flags, np.diff(x)) for x in (design.dense_start, design.sparse_start)
        ]
    columns = np.concatenate(is_shared)
    if not columns.any():
        return structure.head[:0]
    mixing = abs(curvature.head_mixing(curvature.value_jacobian(mode.coordinates)))
    inside, outside = (dense(mixing.T @ mask.astype(float)) > 0 for mask in (columns, ~columns))
    return structure.head[inside & ~outside]


def with_other_dispersions(
    target: Target, curvature: Curvature, mode: Mode
) -> Iterator[np.ndarray]:
    """Where priors and data conflict, one mode trusts each, and the noise takes up the rest."""
    held = dispersions(target, curvature, mode)
    for shift in (-_DISPERSION_SHIFT, _DISPERSION_SHIFT) if len(held) else ():
        start = mode.coordinates.copy()
        start[held] += shift
        if np.isfinite(target.at(start)):
            fitted = climb(target, curvature, start, held=held, iterations=2).coordinates.copy()
            fitted[held] = mode.coordinates[held]
            moved = mode.metric.whiten(fitted[target.structure.head])
            if moved @ moved > 1:
                free = np.setdiff1d(target.structure.head, held)
                yield climb(target, curvature, fitted, held=free, iterations=10).coordinates


class Scan(NamedTuple):
    peaks: list[np.ndarray]
    shoulders: list[np.ndarray]
    """Far places, with no peak, where the data lift a heavy tail until it holds some mass."""


def along_each_coordinate(target: Target, curvature: Curvature, mode: Mode) -> Scan:
    """Other peaks in each scale, and in each coordinate whose prior is not log-concave.

    The other coordinates follow as they do under the working Gaussian.
    """
    structure, root = target.structure, mode.metric.root
    is_odd = structure.has_odd_prior[structure.head]
    is_scale = np.isin(structure.head, structure.drivers) & structure.has_scales
    is_scanned = (is_odd | is_scale) & ~_local_scales(structure)[structure.head]
    sds = np.linalg.norm(root, axis=1)
    peaks = _prior_peaks(curvature, mode.coordinates, structure.head[is_odd], sds[is_odd])
    target.use(mode.metric)
    target.at(mode.coordinates)
    target.whiten_head()
    centre, found, shoulders = target.point.u.copy(), [], []

    def height(position: int, distance: float) -> float:
        u = centre.copy()
        u[: len(root)] += root[position] * (distance / sds[position])
        return target.at_whitened(u)

    for position in np.flatnonzero(is_scanned & ~structure.is_periodic[structure.head]).tolist():
        for sign in (-1, 1):
            last, distance, passed = mode.height, 3.0 * sign, {}
            while last > mode.height - _HOPELESS and abs(distance) < _PRIOR_GRID[-1]:
                if (now := height(position, distance)) > last:
                    found.append(target.point.coordinates.copy())
                    break
                passed[distance] = now - mode.height
                last, distance = now, 2 * distance
            if is_odd[position] and (distance := _shoulder(passed)):
                height(position, distance)
                shoulders.append(target.point.coordinates.copy())
        own = peaks.get(structure.head[position], [])
        for distance in own:
            nearer = height(position, 0.9 * distance)
            if height(position, distance) > (nearer if len(own) == 1 else -np.inf):
                found.append(target.point.coordinates.copy())
    return Scan(found, shoulders)


def _shoulder(heights: dict[float, float]) -> float:
    """The distance at which a tail stands highest above a Cauchy's, if it is far and weighty."""
    lifts = {x: height + 2 * np.log(abs(x)) for x, height in heights.items()}
    distance = max(lifts, key=lifts.__getitem__, default=0.0)
    if abs(distance) < _OUT_OF_REACH or lifts[distance] < next(iter(lifts.values())) + _LIFTED:
        return 0.0
    return distance


def _prior_peaks(
    curvature: Curvature, coordinates: np.ndarray, members: np.ndarray, sds: np.ndarray
) -> dict[int, list[float]]:
    """How many `sds` away each member's prior peaks. All move at once, as independent ones can."""

    def is_rising(distances: np.ndarray | float) -> np.ndarray:
        moved = coordinates.copy()
        moved[members] += distances * sds
        return curvature.other_gradient(moved)[members] > 0

    if not len(members):
        return {}
    rising = np.array([is_rising(distance) for distance in _PRIOR_GRID])
    turns = rising[:-1] & ~rising[1:]
    peaks: dict[int, list[float]] = {member: [] for member in members}
    while turns.any():
        cell, has_turn = turns.argmax(axis=0), turns.any(axis=0)
        turns[cell, np.arange(len(members))] = False
        low, high = _PRIOR_GRID[cell], _PRIOR_GRID[cell + 1]
        for _ in range(30):
            middle = (low + high) / 2
            low, high = np.where(is_rising(middle), (middle, high), (low, middle))
        for member, distance in zip(members[has_turn], low[has_turn], strict=True):
            peaks[member].append(distance)
    return peaks


def scattered(
    target: Target, curvature: Curvature, mode: Mode, initial: np.ndarray, rng: np.random.Generator
) -> Iterator[np.ndarray]:
    """Without end: the mirror image, draws from the priors, and fits to some of the rows."""
    structure = target.structure
    unsure = [is_unsure(likelihood) for likelihood in structure.likelihoods]
    designs = [likelihood.design for likelihood in structure.likelihoods]
    held = dispersions(target, curvature, mode)
    is_free = ~(_local_scales(structure) | structure.is_periodic)
    is_free[structure.effects.coordinate] = structure.has_valleys
    has_normal = structure.prior_precision > 0

    def near_mode(point: np.ndarray) -> np.ndarray:
        point = np.where(is_free, point, mode.coordinates)
        for _ in range(10):  # a vague prior's draw may overflow
            if target.at(point) > mode.height - 1e12:
                break
            point = mode.coordinates + 0.3 * (point - mode.coordinates)
        return point

    def mirrored() -> np.ndarray:
        return near_mode(np.where(has_normal | structure.is_flat, -1, 1) * mode.coordinates)

    def jittered() -> np.ndarray:
        return near_mode(initial + rng.uniform(-2, 2, structure.size))

    def from_priors() -> np.ndarray:
        spread = np.where(has_normal, structure.prior_precision, 0.25) ** -0.5
        return near_mode(rng.normal(np.where(has_normal, structure.prior_mean, initial), spread))

    def fitted(rows: list[np.ndarray], held: np.ndarray | None) -> np.ndarray:
        part = with_rows(
            target, [x if flag else None for x, flag in zip(rows, unsure, strict=True)]
        )
        return climb(part, Curvature(part), mode.coordinates, held=held, iterations=8).coordinates

    def central_half() -> np.ndarray:
        return fitted([_least_outlying(design) for design in designs], None)

    def few_rows() -> np.ndarray:
        count = 2 * len(structure.head)
        return fitted([rng.permutation(design.rows)[:count] for design in designs], held)

    by_rows = any(unsure) and not structure.has_scales
    for make in [central_half] * any(unsure) + [mirrored]:
        yield make()
    for make in cycle([from_priors, *[few_rows] * by_rows, jittered]):
        yield make()


def _least_outlying(design: Design) -> np.ndarray:
    """The half of the rows that have the least leverage, judged column by column."""
    columns = design.dense_columns()
    distance = abs(columns - np.median(columns, axis=1, keepdims=True))
    distance /= np.maximum(np.quantile(distance, 0.75, axis=1, keepdims=True), 1e-300)
    is_continuous = (distance > 0).mean(axis=1) > 0.5
    outlying = distance[is_continuous].max(axis=0, initial=0)
    return np.flatnonzero(outlying <= np.median(outlying))
