"""Places from which a climb may reach another mode than the one in hand."""

from collections.abc import Iterator
from functools import cache

import numpy as np

from pymc_biwls.density.density import Density
from pymc_biwls.density.design import Design
from pymc_biwls.geometry.curvature import Curvature
from pymc_biwls.geometry.fitting import fit_metric
from pymc_biwls.geometry.metric import Metric
from pymc_biwls.geometry.mode import Mode, climb
from pymc_biwls.geometry.scouting import scouted
from pymc_biwls.geometry.whitening import Point, Whitened
from pymc_biwls.regression import Structure, variable_sizes

_FEW_SCALES = 4  # more in one variable are local scales, whose shallow valleys a chain crosses
_HOPELESS = 50.0  # a scan stops this far below the mode: a heavy tail's valley is never so deep
_DISPERSION_SHIFT = 7.0  # in the log: enough for the data to overrule the priors, or to yield
_OUT_OF_REACH = 20.0  # sds, from which a chain fitted to the peak seldom visits a tail
_LIFTED = 0.25  # in log density, which a tail that the data leave alone never gains
_ROUGH_FIT = 60  # passes
_PRIOR_GRID = np.sort(np.outer([-1, 1], np.geomspace(0.1, 1e9, 100)).ravel())  # in posterior sds


def local_scales(structure: Structure) -> np.ndarray:
    mask = np.zeros(structure.size, dtype=bool)
    mask[structure.drivers] = mask[structure.local_scales] = structure.has_scales
    return mask & (variable_sizes(structure.blocks) > _FEW_SCALES)


def dispersions(curvature: Curvature, point: np.ndarray) -> np.ndarray:
    """The head coordinates that enter no predictor but those that all rows share, as sigma's."""
    structure, is_shared = curvature.structure, []
    for _, family, design, *_ in curvature.density.layout.parts:
        flags = [flag and k >= max(family.concave_in, 1) for k, flag in enumerate(design.is_shared)]
        is_shared += [
            np.repeat(flags, np.diff(x)) for x in (design.dense_start, design.sparse_start)
        ]
    columns = np.concatenate([np.zeros(0, dtype=bool), *is_shared])
    if not columns.any():
        return structure.head[:0]
    mixing = abs(curvature.head_mixing(curvature.value_jacobian(point)))
    inside, outside = (mixing.T @ mask.astype(float) > 0 for mask in (columns, ~columns))
    return structure.head[inside & ~outside]


def with_other_dispersions(curvature: Curvature, mode: Mode) -> Iterator[np.ndarray]:
    """Where priors and data conflict, one mode trusts each, and the noise takes up the rest."""
    held = dispersions(curvature, mode.coordinates)
    for shift in (-_DISPERSION_SHIFT, _DISPERSION_SHIFT) if len(held) else ():
        start = mode.coordinates.copy()
        start[held] += shift
        if np.isfinite(curvature.density.height(start)):
            fitted = climb(curvature, start, held=held, iterations=1).coordinates.copy()
            fitted[held] = mode.coordinates[held]
            moved = mode.metric.whiten(fitted[curvature.structure.head])
            if moved @ moved > 1:
                free = np.setdiff1d(curvature.structure.head, held)
                whitened = Whitened(curvature.density, fit_metric(curvature, [fitted], free))
                yield scouted(whitened, whitened.through(fitted), _ROUGH_FIT).coordinates


def along_each_coordinate(curvature: Curvature, mode: Mode) -> tuple[list, list]:
    """Other peaks in each scale, and in each coordinate whose prior is not log-concave.

    Then *shoulders*: far places, with no peak, where the data lift a heavy tail.
    The other coordinates follow as they do under the working Gaussian.
    """
    structure, sds = curvature.structure, mode.metric.sds
    is_odd = structure.priors.is_odd[structure.head]
    is_scale = np.isin(structure.head, structure.drivers) & structure.has_scales
    is_spared = local_scales(structure) | structure.priors.is_periodic
    positions = np.flatnonzero((is_odd | is_scale) & ~is_spared[structure.head]).tolist()
    found, shoulders = [], []
    if not positions:
        return [], []
    peaks = _prior_peaks(curvature.density, mode.coordinates, structure.head[is_odd], sds[is_odd])
    whitened = Whitened(curvature.density, mode.metric)
    centre, _ = whitened.whitening.whiten(mode.coordinates)

    def away(position: int, distance: float) -> Point:
        u = centre.copy()
        u[: len(sds)] += mode.metric.root.matrix[position] * (distance / sds[position])
        return whitened.at(u)

    for position in positions:
        for sign in (-1, 1):
            last, distance, passed = mode.height, 3.0 * sign, {}
            while last > mode.height - _HOPELESS and abs(distance) < _PRIOR_GRID[-1]:
                if (now := away(position, distance)).height > last:
                    found.append(now.coordinates)
                    break
                last = passed[distance] = now.height
                distance *= 2
            if is_odd[position] and (distance := _shoulder(passed)):
                shoulders.append(away(position, distance).coordinates)
        for distance in (own := peaks.get(structure.head[position], [])):
            nearer = away(position, 0.9 * distance).height if len(own) == 1 else -np.inf
            if (now := away(position, distance)).height > nearer:
                found.append(now.coordinates)
    return found, shoulders


def _shoulder(heights: dict[float, float]) -> float:
    """The distance at which a tail stands highest above a Cauchy's, if it is far and weighty."""
    lifts = {x: height + 2 * np.log(abs(x)) for x, height in heights.items()}
    distance = max(lifts, key=lifts.__getitem__, default=0.0)
    if abs(distance) < _OUT_OF_REACH or lifts[distance] < next(iter(lifts.values())) + _LIFTED:
        return 0.0
    return distance


def _prior_peaks(
    density: Density, coordinates: np.ndarray, members: np.ndarray, sds: np.ndarray
) -> dict[int, list[float]]:
    """How many `sds` away each member's prior peaks. All move at once, as independent ones can."""

    def is_rising(distances: np.ndarray | float) -> np.ndarray:
        moved = coordinates.copy()
        moved[members] += distances * sds
        return density.other_gradient(moved)[members] > 0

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
    curvature: Curvature, mode: Mode, initial: np.ndarray, rng: np.random.Generator
) -> Iterator[np.ndarray]:
    """A fit to the central rows, the mirror image, then prior draws, fits to few rows, jitters."""
    density, structure, priors = curvature.density, curvature.structure, curvature.structure.priors
    parts, held = density.layout.parts, dispersions(curvature, mode.coordinates)
    unsure, designs = [part.is_unsure for part in parts], [part.design for part in parts]
    is_free = ~(local_scales(structure) | priors.is_periodic)
    is_free[structure.effects.coordinate] = any(part.family.has_valleys for part in parts)
    has_normal = (precision := priors.precision) > 0

    def near_mode(point: np.ndarray) -> np.ndarray:
        point = np.where(is_free, point, mode.coordinates)
        for _ in range(10):  # a vague prior's draw may overflow
            if density.height(point) > mode.height - 1e12:
                break
            point = mode.coordinates + 0.3 * (point - mode.coordinates)
        return point

    @cache
    def with_held() -> Metric:
        return fit_metric(curvature, [mode.coordinates], held) if len(held) else mode.metric

    def fitted(rows: list[np.ndarray], metric: Metric) -> np.ndarray:
        part = density.with_rows(
            [x if flag else None for x, flag in zip(rows, unsure, strict=True)]
        )
        whitened = Whitened(part, metric)
        return scouted(whitened, whitened.through(mode.coordinates), _ROUGH_FIT).coordinates

    if any(unsure):
        yield fitted([_least_outlying(design) for design in designs], mode.metric)
    yield near_mode(np.where(has_normal | priors.is_flat, -1, 1) * mode.coordinates)
    centre = np.where(has_normal, priors.mean, initial)
    while True:
        yield near_mode(rng.normal(centre, np.where(has_normal, precision, 0.25) ** -0.5))
        if any(unsure) and not structure.has_scales:
            count = 2 * max(len(structure.head), 1)
            yield fitted([rng.permutation(design.rows)[:count] for design in designs], with_held())
        yield near_mode(initial + rng.uniform(-2, 2, structure.size))


def _least_outlying(design: Design) -> np.ndarray:
    """The half of the rows that have the least leverage, judged column by column."""
    columns = design.stored().dense.matrix()[:, : design.rows]
    distance = abs(columns - np.median(columns, axis=1, keepdims=True))
    distance /= np.maximum(np.quantile(distance, 0.75, axis=1, keepdims=True), 1e-300)
    is_continuous = (distance > 0).mean(axis=1) > 0.5
    outlying = distance[is_continuous].max(axis=0, initial=0)
    return np.flatnonzero(outlying <= np.median(outlying))
