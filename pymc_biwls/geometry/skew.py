"""Fit a mode's warp to profiles of the density, which show tails that a warm-up seldom visits.

Where its draws then prove a profile wrong, fit the warp to them.
"""

import numpy as np
from scipy.special import exprel, ndtr, ndtri

from pymc_biwls.density.density import Density
from pymc_biwls.geometry.mode import Mode
from pymc_biwls.geometry.warp import Warp
from pymc_biwls.geometry.whitening import Whitened
from pymc_biwls.regression import Structure

_DISTANCES = (0.8, 1.6, 2.4, 3.2, 4.2, 5.6, 8, 12, 18, 27, 40)  # in the metric's sds
_PRIOR_GRID = np.linspace(-12, 12, 49)  # in the log of a scale
_FALL = 9.0  # in log density, at which a profile ends
_MOST_INFLATION = 2.5  # of a variance by correlation: a warp would bend a narrower ridge
_FURTHEST, _WIDTH = 3.7, 1.0  # Normal scores, like the knees
# A bend is a share of the slope. Small ones gain less than a profile's own error costs.
_KNEES, _BENDS = (x.ravel() for x in np.mgrid[-2:2.1:0.5, -0.9:0.91:0.1])
_LEAST_BEND = 0.25
_SCORES = np.linspace(-2, 2, 9)  # of the quantiles that a window's draws can tell
_MISFIT = 0.3  # an error in those scores that noise seldom gives to 30 effective draws
_MENDED = 2 / 3  # of a misfit: a hyperbola that leaves more is not the shape that was missing


def with_warp(density: Density, mode: Mode) -> Mode:
    structure, metric = density.structure, mode.metric
    if structure.is_linear and not structure.has_scales:
        return mode
    places = structure.head.searchsorted(structure.head_with_terms)
    units = np.eye(len(structure.head))[:, places] * (sds := metric.sds[places])
    is_loose = (metric.root.solve(units) ** 2).sum(axis=0) < _MOST_INFLATION
    whitened, shapes, local = Whitened(density, metric), {}, metric.local
    for place, sd in zip(places[is_loose], sds[is_loose], strict=True):
        if found := _hyperbola(*_quantiles(*_profile(whitened, metric.root.matrix[place] / sd))):
            shapes[structure.head[place]] = _scaled(found, metric.offset[place], sd)
    for name in structure.blocks if len(structure.local_scales) else ():
        own = structure.mask([name])[structure.local_scales]
        members = structure.local_scales[own]
        profile = own.any() and _prior_profile(density, mode.coordinates, members)
        if profile and (found := _hyperbola(*_quantiles(*profile))):
            shapes |= dict.fromkeys(members, _scaled(found, 0, 1))
            local = local._replace(offset=np.where(own, 0, local.offset))
    return mode._replace(metric=metric._replace(warp=Warp().with_shapes(shapes), local=local))


def refitted_warp(structure: Structure, warp: Warp, draws: np.ndarray, among: np.ndarray) -> Warp:
    """With a new hyperbola for each of some coordinates whose draws it leaves far from Normal."""
    shapes: dict[int, tuple] = {}
    for j in np.intersect1d(among, structure.head_with_terms):
        quantiles = np.zeros((len(_SCORES), structure.size))
        quantiles[:, j] = x = np.quantile(draws[:, j], ndtr(_SCORES))
        centre, sd = np.median(x), np.ptp(x) / np.ptp(_SCORES)
        misfit = _misfit(warp.undone(quantiles)[:, j])
        if misfit > _MISFIT and (found := _hyperbola(_SCORES, (x - centre) / sd)):
            shape = {j: _scaled(found, centre, sd)}
            if _misfit(warp.with_shapes(shape).undone(quantiles)[:, j]) < _MENDED * misfit:
                shapes |= shape
    return warp.with_shapes(shapes) if shapes else warp


@np.errstate(all="ignore")
def _misfit(quantiles: np.ndarray) -> float:
    return _SCORES.std() * np.sqrt(1 - np.corrcoef(quantiles, _SCORES)[0, 1] ** 2)


def _scaled(hyperbola: tuple, centre: float, sd: float) -> tuple:
    level, slope, bend, knee = hyperbola
    return centre + sd * level, slope, bend, centre + sd * knee, sd * _WIDTH


def _prior_profile(
    density: Density, coordinates: np.ndarray, members: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Of a typical one among many local scales, few of which the data move."""
    places, moved, slopes = np.median(coordinates[members]) + _PRIOR_GRID, coordinates.copy(), []
    for place in places:
        moved[members] = place
        slopes.append(np.median(density.other_gradient(moved)[members]))
    heights = np.append(0, (np.convolve(slopes, [0.5, 0.5], "valid") * np.diff(places)).cumsum())
    is_near = heights > heights.max() - 2 * _FALL
    return places[is_near], heights[is_near] - heights.max()


def _profile(whitened: Whitened, direction: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Distances, and the heights there above the centre's."""
    heights = {0.0: whitened.along_head(0 * direction).height}
    for sign in (-1, 1):
        for distance in (sign * x for x in _DISTANCES):
            heights[distance] = whitened.along_head(distance * direction).height
            if not heights[distance] > heights[0] - _FALL:
                break
    distances, found = np.transpose(sorted(heights.items()))
    return distances, found - heights[0]


@np.errstate(all="ignore")
def _quantiles(distances: np.ndarray, heights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Normal scores, and the distances at which a profile has them."""
    masses = np.diff(distances) * np.exp(heights[:-1]) * exprel(np.diff(heights))
    scores = ndtri(masses.cumsum()[:-1] / masses.sum())
    return scores[is_used := abs(scores) < _FURTHEST], distances[1:-1][is_used]


@np.errstate(all="ignore")
def _hyperbola(scores: np.ndarray, distances: np.ndarray) -> tuple | None:
    """The level, slope, bend and knee that best take Normal scores to their distances."""
    if len(scores) < 5:
        return None
    weights = np.gradient(scores, distances) ** 2  # so that errors count in scores
    weights, d = weights / weights.sum(), scores - _KNEES[:, None]
    curves = d + _BENDS[:, None] * np.hypot(d, _WIDTH)
    centred = curves - (curves @ weights)[:, None]
    products = centred @ (weights * distances)
    slopes = products / (centred**2 @ weights)
    best = np.argmax(slopes * products)
    if abs(_BENDS[best]) < _LEAST_BEND:
        return None
    level = (distances - slopes[best] * curves[best]) @ weights
    return level, slopes[best], slopes[best] * _BENDS[best], _KNEES[best]
