"""Split tall data into heavy rows, and light ones whose remainders have small, proven bounds.

With M = LL' for the rows' Gram matrix, a row's predictor x'δ moves by at most |L⁻¹x| |L'δ|.
"""

from functools import partial, reduce
from typing import NamedTuple

import numpy as np
import scipy.linalg

from pymc_biwls.density.columns import StoredColumns
from pymc_biwls.density.density import Density
from pymc_biwls.density.design import Design
from pymc_biwls.density.layout import Bounds, LightRows, Part
from pymc_biwls.density.row_formula import by_row
from pymc_biwls.density.stages import Quadratic
from pymc_biwls.families.expansion import FLOOR, expansion, weight_pairs
from pymc_biwls.matrices import dense

_SPARE_SDS = 4.0  # in the radius, beyond √p: a draw lies outside less than once in a million
_FETCH = 40.0  # rows in a pass that cost as much as one at a random place
_HEAVY = 1 / _FETCH  # how often a row may be drawn, before reading it always is cheaper
_MOST_WORK = 0.3  # of a pass, as a draw may take several transitions
_RIDGE = 1e-10  # for columns that are collinear, as an intercept is with its groups
_LOPSIDED = 0.5  # the light rows' least share of any direction's weight


class _Expanded(NamedTuple):
    heavy: np.ndarray
    scores: np.ndarray
    gram: np.ndarray

    def plus(self, other: _Expanded) -> _Expanded:
        heavy = np.append(self.heavy, other.heavy)
        return _Expanded(heavy, self.scores + other.scores, self.gram + other.gram)


def with_bounded_rows(density: Density, centre: np.ndarray) -> list[Part]:
    """The parts, with each borrowed one split around the coordinates `centre` if that pays."""
    layout, parts = density.layout, list(density.layout.parts)
    moves = np.diff(layout.mixing.indptr) > (layout.mixing[:, [layout.structure.size]] != 0).sum(1)
    for number, (part, span) in enumerate(zip(layout.parts, layout.spans, strict=True)):
        if part.design.is_borrowed:
            gram = density.working_model([centre]).gram
            gram, multipliers = dense(gram[span][:, span]), density.multipliers_at(centre)[span]
            parts[number] = _split(density, part, multipliers, gram, moves[span]) or part
    return parts


def _split(
    density: Density, part: Part, centre: np.ndarray, gram: np.ndarray, moves: np.ndarray
) -> Part | None:
    """`moves` is a mask of the multipliers that are not constants."""
    whole, moving = part.design, np.ix_(moves, moves)
    radius = np.sqrt(moves.sum()) + _SPARE_SDS
    usual = 2 * (np.sqrt(moves.sum()) / radius) ** 3 + FLOOR
    ridge = np.diag(_RIDGE * gram.diagonal()[moves] + np.finfo(float).tiny)
    cumulative = np.zeros(whole.rows + 1)

    def expanded(metric: np.ndarray) -> tuple[np.ndarray, _Expanded]:
        root, reach = np.zeros((2, len(metric), whole.columns))
        root[:, moves] = factor = scipy.linalg.cholesky(metric + ridge, check_finite=False) / radius
        reach[:, moves] = scipy.linalg.solve_triangular(factor, np.eye(len(factor))).T
        expand = partial(_expand, part, centre, reach, _HEAVY / usual, cumulative[1:])
        chunks = whole.chunks(len(reach) * len(whole.is_shared))
        return root, reduce(_Expanded.plus, density.each(expand, chunks))

    try:
        root, found = expanded(gram[moving])
        shares = scipy.linalg.eigvalsh(found.gram[moving] + ridge, gram[moving] + ridge)
        # Where heavy rows alone hold a coefficient it may roam far, and no light row notices.
        if 0 < shares.min(initial=1) < _LOPSIDED and len(found.heavy) < _MOST_WORK * whole.rows:
            root, found = expanded(found.gram[moving])
    except np.linalg.LinAlgError, ValueError:
        return None
    rounding = np.finfo(float).eps * cumulative.sum()  # that the running sum may take from a bound
    np.add(cumulative, rounding, out=cumulative, where=cumulative > 0)
    np.cumsum(cumulative, out=cumulative)
    drawn = usual * cumulative[-1]
    if len(found.heavy) + _FETCH * drawn > _MOST_WORK * whole.rows:
        return None
    work = _FETCH * drawn * whole.work / whole.rows + 2 * root.size
    quadratic = Quadratic(centre, found.scores, (found.gram + found.gram.T) / 2)
    light = LightRows(whole, quadratic, Bounds(root, cumulative, work))
    return part._replace(design=whole.part(found.heavy), light=light)


def _spans(
    design: Design, centre: np.ndarray, reach: np.ndarray, has_free_level: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The predictors at the centre, and how far each can move."""
    moved = design.predictors(reach)
    moved = moved - moved[:1] if has_free_level else moved
    reaches = np.sqrt(np.einsum("kji,kji->ki", moved, moved))[:, None]
    return design.predictors(centre[None]), reaches


@np.errstate(all="ignore")
def _expand(
    part: Part, centre: np.ndarray, reach: np.ndarray, most: float, bounds: np.ndarray, rows: slice
) -> _Expanded:
    """Of one chunk, whose light rows' `bounds` it fills in."""
    design, predictors = part.design.part(rows), len(part.design.is_shared)
    count = 1 + predictors + len(weight_pairs(predictors))
    spans = _spans(design, centre, reach, part.family.has_free_level)
    results = by_row(expansion, part.family, design, count, *spans)[:, 0]
    is_heavy = ~((results[0] <= most) & np.isfinite(results.sum(axis=0)))
    results[:, is_heavy] = 0
    bounds[rows], scores, curvatures = results[0], *np.split(results[1:], [predictors])
    gram = dense(design.gram(StoredColumns.of(curvatures, design.rows).blocks))
    return _Expanded(rows.start + np.flatnonzero(is_heavy), design.column_scores(scores), gram)
