"""From a block of a design to its predictors, and from its rows' scores to its columns'.

These are routines of their own, so that they compile once and not for each family.
"""

from typing import NamedTuple

import numpy as np

from pymc_biwls.density.columns import BLOCK, ColumnsByRow, aligned_zeros, load_blocks
from pymc_biwls.density.design import Design
from pymc_biwls.density.runs import add_product, add_transposed
from pymc_biwls.native.routine import Routine, bind, loop
from pymc_biwls.native.vector_math import VECTORS, add_dots, add_multiples

_TILE = 8  # rows of a wide design, which are still in cache when their scores are known


class Place(NamedTuple):
    """Where a pass has come to: a block, its rows, and within it those of a tile."""

    block: np.ndarray
    rows: np.ndarray
    tile: np.ndarray


class Products(NamedTuple):
    """Routines for the start of a block, for each side of a tile's mathematics, and for the end."""

    begin: list[Routine]
    around: list[Routine]
    end: list[Routine]
    outcomes: np.ndarray
    """All blocks, or room for one, which `begin` fills."""
    tile: int


def bind_products(
    design: Design, place: Place, multipliers: np.ndarray, scores: np.ndarray, work: np.ndarray
) -> Products:
    """`work` begins with a block for each predictor, then one for each's scores."""
    begin, end, by_row = [], [], work[len(design.sparse) * BLOCK :]
    sources = design.dense, design.outcomes
    if design.is_borrowed:
        dense, outcomes = rooms = [aligned_zeros(1, x.count, BLOCK) for x in sources]
        for source, room in zip(sources, rooms, strict=True):
            begin.append(bind(load_blocks, source.table, place.rows, room))
    else:
        dense, outcomes = (x.memory for x in sources)
    if len(design.entries.value):
        begin.append(bind(add_product, design.entries, place.block, multipliers, work))
        end.append(bind(add_transposed, design.entries, place.block, by_row, scores))
    is_by_row = isinstance(design.dense, ColumnsByRow)
    predict, collect = (_predict_by_row, _collect_by_row) if is_by_row else (_predict, _collect)
    around = [
        bind(predict, dense, design.dense_start, place, multipliers, work),
        bind(collect, dense, design.dense_start, place, by_row, scores),
    ]
    return Products(begin, around, end, outcomes, _TILE if is_by_row else BLOCK)


@loop
def _predict(
    dense: np.ndarray, start: np.ndarray, place: Place, beta: np.ndarray, etas: np.ndarray
) -> None:
    block, count = dense[min(place.block[0], len(dense) - 1)], place.tile[1]
    padded = 0, count + -count % VECTORS
    for k in range(len(start) - 1):
        add_multiples(block, (start[k], start[k + 1]), padded, beta, etas[k * BLOCK :])


@loop
def _collect(
    dense: np.ndarray, start: np.ndarray, place: Place, by_row: np.ndarray, scores: np.ndarray
) -> None:
    block, rows = dense[min(place.block[0], len(dense) - 1)], (0, place.tile[1])
    for k in range(len(start) - 1):
        add_dots(block, (start[k], start[k + 1]), rows, by_row[k * BLOCK :], scores)


@loop
def _predict_by_row(
    dense: np.ndarray, start: np.ndarray, place: Place, beta: np.ndarray, etas: np.ndarray
) -> None:
    block, rows = dense[place.block[0]], (place.tile[0], place.tile[1])
    for k in range(len(start) - 1):
        add_dots(block, rows, (start[k], start[k + 1]), beta, etas[k * BLOCK :])


@loop
def _collect_by_row(
    dense: np.ndarray, start: np.ndarray, place: Place, by_row: np.ndarray, scores: np.ndarray
) -> None:
    block, rows = dense[place.block[0]], (place.tile[0], place.tile[1])
    for k in range(len(start) - 1):
        add_multiples(block, rows, (start[k], start[k + 1]), by_row[k * BLOCK :], scores)
