"""Split tall data into heavy rows, and light ones whose remainders have small, proven bounds.

With M = LL' for the rows' Gram matrix, a row's predictor x'δ moves by at most |L⁻¹x| |L'δ|.
"""

from collections.abc import Callable
from functools import partial, reduce
from typing import NamedTuple

import numpy as np
import scipy.linalg

from pymc_biwls.density.columns import StoredColumns
from pymc_biwls.density.density import Density
from pymc_biwls.density.design import Design
from pymc_biwls.density.layout import Bounds, DistantRows, Layout, LightRows, Part
from pymc_biwls.density.row_formula import by_row
from pymc_biwls.density.stages import Quadratic
from pymc_biwls.families.expansion import FLOOR, expansion, weight_pairs
from pymc_biwls.matrices import dense

_SPARE_SDS = 4.0  # in the radius, beyond √p: a draw lies outside less than once in a million
_LEEWAY = 0.5  # sds of those that a centre off the mode may use up
_FETCH = 40.0  # rows in a pass that cost as much as one at a random place
_HEAVY = 1 / _FETCH  # how often a row may be drawn, before reading it always is cheaper
_MOST_WORK = 0.3  # of a pass, as a draw may take several transitions
_RIDGE = 1e-10  # for columns that are collinear, as an intercept is with its groups
_LOPSIDED = 0.5  # the light rows' least share of any direction's weight


class Region(NamedTuple):
    """The multipliers for which `root @ (multipliers - centre)` is shorter than 1."""

    centre: np.ndarray
    root: np.ndarray
    reach: np.ndarray
    """Its rows are the moves that `root` takes to unit vectors."""

    @classmethod
    def of(cls, centre: np.ndarray, gram: np.ndarray, moves: np.ndarray) -> Region:
        """`moves` is a mask of the multipliers that are not constants."""
        root, reach = np.zeros((2, moves.sum(), len(centre)))
        factor = scipy.linalg.cholesky(_ridged(gram, moves), check_finite=False)
        root[:, moves] = factor = factor / (np.sqrt(len(root)) + _SPARE_SDS)
        reach[:, moves] = scipy.linalg.solve_triangular(factor, np.eye(len(factor))).T
        return cls(centre, root, reach)

    @property
    def usual_rate(self) -> float:
        """How often a transition draws a row, for each unit of its bound."""
        return 2 * self._share(0) ** 3 + FLOOR

    def covers(self, points: np.ndarray) -> bool:
        """Whether these multipliers lie about as far inside as a posterior's should."""
        lengths = np.linalg.norm((points - self.centre) @ self.root.T, axis=1)
        return bool(lengths.mean() < self._share(_LEEWAY))

    def _share(self, sds: float) -> float:
        """Of the radius, at some sds beyond the usual distance."""
        return (np.sqrt(len(self.root)) + sds) / (np.sqrt(len(self.root)) + _SPARE_SDS)


class Expanded(NamedTuple):
    heavy: np.ndarray
    scores: np.ndarray
    gram: np.ndarray

    def plus(self, other: Expanded) -> Expanded:
        heavy = np.append(self.heavy, other.heavy)
        return Expanded(heavy, self.scores + other.scores, self.gram + other.gram)


def moving(layout: Layout) -> np.ndarray:
    """A mask of the multipliers that are not constants."""
    return np.diff(layout.mixing.indptr) > (layout.mixing[:, [layout.structure.size]] != 0).sum(1)


def expanded(part: Part, region: Region, bounds: np.ndarray, each: Callable = map) -> Expanded:
    """Also fills in the light rows' `bounds`."""
    expand = partial(_expand, part, region, bounds)
    chunks = part.design.chunks(len(region.reach) * len(part.design.is_shared))
    return reduce(Expanded.plus, each(expand, chunks))


def light_rows(
    whole: Design | DistantRows,
    region: Region,
    scores: np.ndarray,
    gram: np.ndarray,
    cumulative: np.ndarray,
    row_work: float,
) -> LightRows:
    work = _FETCH * region.usual_rate * cumulative[-1] * row_work + 2 * region.root.size
    quadratic = Quadratic(region.centre, scores, (gram + gram.T) / 2)
    return LightRows(whole, quadratic, Bounds(region.root, cumulative, work))


def with_bounded_rows(density: Density, centre: np.ndarray) -> list[Part]:
    """The parts, with each borrowed one split around the coordinates `centre` if that pays."""
    layout, parts, moves = density.layout, list(density.layout.parts), moving(density.layout)
    for number, (part, span) in enumerate(zip(layout.parts, layout.spans, strict=True)):
        if part.design.is_borrowed:
            gram = density.working_model([centre]).gram
            gram, multipliers = dense(gram[span][:, span]), density.multipliers_at(centre)[span]
            parts[number] = _split(density, part, multipliers, gram, moves[span]) or part
    return parts


def _split(
    density: Density, part: Part, centre: np.ndarray, gram: np.ndarray, moves: np.ndarray
) -> Part | None:
    whole, cumulative = part.design, np.zeros(part.design.rows + 1)
    try:
        region = Region.of(centre, gram, moves)
        found = expanded(part, region, cumulative[1:], density.each)
        light_gram = found.gram + np.diag(_RIDGE * gram.diagonal())
        shares = scipy.linalg.eigvalsh(_ridged(light_gram, moves), _ridged(gram, moves))
        # Where heavy rows alone hold a coefficient it may roam far, and no light row notices.
        if 0 < shares.min(initial=1) < _LOPSIDED and len(found.heavy) < _MOST_WORK * whole.rows:
            region = Region.of(centre, light_gram, moves)
            found = expanded(part, region, cumulative[1:], density.each)
    except np.linalg.LinAlgError, ValueError:
        return None
    rounding = np.finfo(float).eps * cumulative.sum()  # that the running sum may take from a bound
    np.add(cumulative, rounding, out=cumulative, where=cumulative > 0)
    np.cumsum(cumulative, out=cumulative)
    if len(found.heavy) + _FETCH * region.usual_rate * cumulative[-1] > _MOST_WORK * whole.rows:
        return None
    light = light_rows(whole, region, found.scores, found.gram, cumulative, whole.work / whole.rows)
    return part._replace(design=whole.part(found.heavy), light=light)


def _ridged(gram: np.ndarray, moves: np.ndarray) -> np.ndarray:
    gram = gram[np.ix_(moves, moves)]
    return gram + np.diag(_RIDGE * gram.diagonal() + np.finfo(float).tiny)


def _spans(
    design: Design, centre: np.ndarray, reach: np.ndarray, has_free_level: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The predictors at the centre, and how far each can move."""
    moved = design.predictors(reach)
    moved = moved - moved[:1] if has_free_level else moved
    reaches = np.sqrt(np.einsum("kji,kji->ki", moved, moved))[:, None]
    return design.predictors(centre[None]), reaches


@np.errstate(all="ignore")
def _expand(part: Part, region: Region, bounds: np.ndarray, rows: slice) -> Expanded:
    """Of one chunk, whose light rows' `bounds` it fills in."""
    design, predictors = part.design.part(rows), len(part.design.is_shared)
    count = 1 + predictors + len(weight_pairs(predictors))
    spans = _spans(design, region.centre, region.reach, part.family.has_free_level)
    results = by_row(expansion, part.family, design, count, *spans)[:, 0]
    is_heavy = ~((results[0] * region.usual_rate <= _HEAVY) & np.isfinite(results.sum(axis=0)))
    results[:, is_heavy] = 0
    bounds[rows], scores, curvatures = results[0], *np.split(results[1:], [predictors])
    gram = dense(design.gram(StoredColumns.of(curvatures, design.rows).blocks))
    return Expanded(rows.start + np.flatnonzero(is_heavy), design.column_scores(scores), gram)
