"""Split the rows by draws: a light one is close to the quadratic fitted to it over those draws.

Such a split only guides a path between its full passes. It needs nothing of the family, and pays
where a transition takes many sub-steps.
"""

from functools import cache, partial
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from pymc_biwls.density.columns import StoredColumns
from pymc_biwls.density.density import Density
from pymc_biwls.density.layout import LightRows, Part
from pymc_biwls.density.row_formula import by_row
from pymc_biwls.density.stages import Quadratic
from pymc_biwls.families.expansion import value_and_scores, weight_pairs
from pymc_biwls.geometry.metric import Metric
from pymc_biwls.geometry.whitening import Whitening
from pymc_biwls.matrices import dense

_WORTHWHILE = 5e5  # work in a quarter turn, from which the fit and its compilation are repaid
_LEAST_GAIN = 1.5  # as the estimate of the work is rough
_OVERHEAD = 3000  # the work of a sub-step that reads no row
_PASSES = 6.0  # to a quarter turn, that follow remainders whose sum has an sd of 1
_PROBES, _NODES = 32, 8
_FAR = 1.5  # times a row's spread, over which its remainder is ranked
_LEVELS = np.geomspace(1e-10, 1, 61)  # of that remainder's variance, at which the rows may be cut


class Guide(NamedTuple):
    """A cheap density, which a path follows for `stride` sub-steps between full passes."""

    density: Density
    stride: int


def fit_guide(density: Density, metric: Metric, draws: np.ndarray, fineness: float) -> Guide | None:
    """By splitting the costliest part, if that saves enough work."""
    parts, spans = list(density.layout.parts), density.layout.spans
    if not parts or density.layout.is_wide:
        return None
    number = max(range(len(parts)), key=lambda k: parts[k].work)
    part, whole = parts[number], parts[number].design
    least = density.work - whole.work + whole.columns**2 + _OVERHEAD  # in a sub-step
    plain = fineness * density.work
    if part.is_looped or plain < max(
        _WORTHWHILE, 2 * _LEAST_GAIN * (fineness * least + density.work)
    ):
        return None
    # Draws seldom touch the steep sides that hold them in. The metric's Gaussian passes through.
    probes = np.random.default_rng(0).standard_normal((_PROBES, draws.shape[1]))
    colour = Whitening(metric, density.leaves).colour
    points = [*draws, *(colour(u)[0] for u in probes)]
    multipliers = np.array([density.multipliers_at(x)[spans[number]] for x in points])
    chunks = whole.chunks(len(points) * len(whole.is_shared))
    fits = density.each(lambda rows: _fit(part, rows, multipliers), chunks)
    levels, scores, weights, sums = map(partial(np.concatenate, axis=-1), zip(*fits, strict=True))

    # For each level that the light rows might reach. A path's error falls as its passes squared.
    sds = sums.reshape(len(points), -1, len(_LEVELS)).sum(axis=1).cumsum(axis=1).std(axis=0)
    heavy = 1 - np.bincount(levels, minlength=len(_LEVELS))[: len(_LEVELS)].cumsum() / whole.rows
    passes = np.maximum(_PASSES * np.sqrt(sds), 1)
    work = fineness * (least + heavy * whole.work) + passes * density.work
    best = np.argmin(work := np.nan_to_num(work, nan=np.inf))
    stride = round(fineness / passes[best]) if _LEAST_GAIN * work[best] < plain else 1
    if stride < 2:
        return None
    scores[:, levels > best] = weights[:, levels > best] = 0
    gram = dense(whole.gram(StoredColumns.of(weights, whole.rows).blocks))
    centre, scores = multipliers.mean(axis=0), whole.column_scores(scores)
    light = LightRows(whole, Quadratic(centre, scores, (gram + gram.T) / 2))
    parts[number] = part._replace(design=whole.part(np.flatnonzero(levels > best)), light=light)
    return Guide(density.with_parts(parts), stride)


@np.errstate(all="ignore")
def _fit(part: Part, rows: slice, multipliers: np.ndarray) -> tuple[np.ndarray, ...]:
    """Each row's level, score and weights; and the sum of each level's remainders, by point."""
    design, count = part.design.part(rows), len(part.design.is_shared)
    evaluated = partial(by_row, value_and_scores, part.family, design, 1 + count)
    etas = design.predictors(multipliers)
    t = etas - (centre := etas.mean(axis=1, keepdims=True))

    # The fit is at even nodes of each row's own spread. The points' chance would be common to all.
    spread = np.einsum("kpi,mpi->ikm", t, t) / len(multipliers)
    spread += np.eye(count) * (1e-9 * spread + 1e-18 * np.square(centre).T + 1e-200)
    root, nodes = np.sqrt(spread) if count == 1 else np.linalg.cholesky(spread), _nodes(count)
    scores = evaluated(centre + np.einsum("ikm,mp->kpi", root, nodes))[1:]
    pull = np.einsum("kp,mpi->ikm", nodes, -scores) / nodes.shape[1]
    slopes = pull / root if count == 1 else np.linalg.solve(root.mT, pull)
    weights = np.array([slopes[:, k, m] + slopes[:, m, k] for k, m in weight_pairs(count)]) / 2
    scores = scores.mean(axis=1)

    def remainders(t: np.ndarray) -> np.ndarray:
        found = evaluated(centre + t)[0] - np.einsum("ki,kpi->pi", scores, t)
        for weight, (k, m) in zip(weights, weight_pairs(count), strict=True):
            found += (0.5 if k == m else 1) * weight * t[k] * t[m]
        return found

    far = remainders(_FAR * np.einsum("ikm,mp->kpi", root, nodes))
    levels = _LEVELS.searchsorted(far.var(axis=0))
    sums = [np.bincount(levels, x, len(_LEVELS))[: len(_LEVELS)] for x in remainders(t)]
    return levels, scores, weights, np.array(sums)


@cache
def _nodes(predictors: int) -> np.ndarray:
    """Symmetric and about Normal, with a unit covariance: (predictors, nodes)."""
    half = _NODES * predictors
    line, rng = ndtri(0.5 + (np.arange(half) + 0.5) / (2 * half)), np.random.default_rng(0)
    nodes = np.array([rng.permutation(line) * rng.choice([-1, 1], half) for _ in range(predictors)])
    nodes = np.linalg.solve(np.linalg.cholesky(nodes @ nodes.T / half), nodes)
    return np.hstack([nodes, -nodes])
