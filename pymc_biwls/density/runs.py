"""Sparse matrices for compiled code, whose regular stretches need no indices and so vectorise.

A *run* is entries in consecutive rows, and in one column or in consecutive ones. A group's rows
make the first kind, and an effect for each row the second.
"""

from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from pymc_biwls.native.routine import loop, summing

SHORTEST_RUN = 8  # a shorter one takes longer to begin than its entries take alone
ONLY_BLOCK = np.zeros(1, dtype=int)
_GOLDEN = 0.618  # whose multiples fall evenly between 0 and 1


class Runs(NamedTuple):
    """A stack of matrices, one for each block of a design's rows."""

    start: np.ndarray
    """(blocks + 1, 2): where each block's runs begin, and its lone entries."""
    runs: np.ndarray
    """Rows of a place in `value`, a length, a first row, a first column and a step in columns."""
    row: np.ndarray
    column: np.ndarray
    """Of the lone entries, whose values come first."""
    value: np.ndarray

    @property
    def cost(self) -> int:
        """Of a product, in lone entries."""
        return len(self.row) + SHORTEST_RUN // 2 * len(self.runs)

    @classmethod
    def of(cls, matrix: sp.csr_array) -> Runs:
        row, column, value = in_lanes(matrix)
        return cls.found(np.zeros_like(row), row, column, value, 1)

    @classmethod
    def picking(cls, columns: np.ndarray) -> Runs:
        """With a 1 in each row."""
        rows = np.arange(len(columns))
        return cls.found(np.zeros_like(rows), rows, columns.astype(int), np.ones(len(rows)), 1)

    @classmethod
    def found(
        cls, block: np.ndarray, row: np.ndarray, column: np.ndarray, value: np.ndarray, blocks: int
    ) -> Runs:
        """Among neighbours in the order given."""
        if not len(row):
            none, at_zero = np.zeros(0, np.uint32), np.zeros((blocks + 1, 2), np.uint64)
            return cls(at_zero, np.zeros((0, 5), np.uint64), none, none, np.zeros(0))
        first, stop, step = _stretches(block, row, column)
        marks = np.zeros(len(row) + 1, dtype=np.int8)
        marks[first] += 1
        marks[stop] -= 1
        is_in_run = marks[:-1].cumsum(dtype=np.int8).view(bool)
        lone, lengths = np.flatnonzero(~is_in_run), stop - first
        lone = lone[_spread_out(block[lone], column[lone])]
        places = len(lone) + lengths.cumsum() - lengths
        runs = np.array([places, lengths, row[first], column[first], step], dtype=np.uint64)
        order = block[first].argsort(kind="stable")
        start = [block[x].searchsorted(np.arange(blocks + 1)) for x in (first[order], lone)]
        return cls(
            np.column_stack(start).astype(np.uint64),
            np.ascontiguousarray(runs.T[order]),
            row[lone].astype(np.uint32),
            column[lone].astype(np.uint32),
            np.concatenate([value[lone], value[is_in_run]], dtype=float),
        )


def in_lanes(matrix: sp.csr_array) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Rows, columns and values: of each row's first entry, then of each one's second, and so on."""
    row = np.arange(matrix.shape[0]).repeat(np.diff(matrix.indptr))
    order = (np.arange(len(row)) - matrix.indptr[row]).argsort(kind="stable")
    return row[order], matrix.indices[order].astype(int), matrix.data[order]


def order_for_runs(matrices: list[sp.csr_array]) -> np.ndarray:
    """Of their rows, by the group that each one's rarest column marks.

    A large group's rows come together. Small groups take turns, so that their columns ascend.
    """
    rows, width = matrices[0].shape[0], sum(matrix.shape[1] for matrix in matrices)
    rarest, offset = np.full(rows, (rows + 1) * width), 0
    for matrix in matrices:
        row, column = matrix.tocoo().coords
        np.minimum.at(rarest, row, np.bincount(column)[column] * width + offset + column)
        offset += matrix.shape[1]
    size, group = np.divmod(rarest, width)
    group[size > rows] = width
    order = group.argsort(kind="stable")
    rank = np.arange(rows) - group[order].searchsorted(group[order])
    return order[np.where(size[order] < 2 * SHORTEST_RUN, rank, rows).argsort(kind="stable")]


def _stretches(block: np.ndarray, row: np.ndarray, column: np.ndarray) -> tuple[np.ndarray, ...]:
    """Where each run begins and ends, and its step."""
    steps = np.diff(column)
    steps[(np.diff(row) != 1) | (np.diff(block) != 0) | (steps < 0) | (steps > 1)] = -1
    edges = np.flatnonzero(np.diff(steps, prepend=-2, append=-2))
    is_long = (np.diff(edges) >= SHORTEST_RUN - 1) & (steps[edges[:-1]] >= 0)
    first, stop = edges[:-1][is_long], edges[1:][is_long] + 1
    stop[:-1] = np.minimum(stop[:-1], first[1:])  # where two meet in one entry
    return first, stop, steps[first]


def _spread_out(block: np.ndarray, column: np.ndarray) -> np.ndarray:
    """An order by block, with each column's entries evenly apart: neighbours would add in turn."""
    order = np.argsort(keys := block * (column.max(initial=0) + 1) + column, kind="stable")
    first = np.flatnonzero(np.diff(keys[order], prepend=-1))
    counts = np.diff(first, append=len(order))
    rank, stagger = np.arange(len(order)) - first.repeat(counts), column[order] * _GOLDEN % 0.99
    return order[np.argsort(block[order] + (rank + stagger) / counts.repeat(counts), kind="stable")]


@loop
def add_product(matrix: Runs, chosen: np.ndarray, x: np.ndarray, result: np.ndarray) -> None:
    """Of the block whose number `chosen` holds."""
    block, (start, runs, rows, columns, value) = chosen[0], matrix
    for k in range(start[block, 0], start[block + 1, 0]):
        place, length, row, column = runs[k, 0], runs[k, 1], runs[k, 2], runs[k, 3]
        if runs[k, 4]:
            for i in range(length):
                result[row + i] += value[place + i] * x[column + i]
        else:
            multiple = x[column]
            for i in range(length):
                result[row + i] += value[place + i] * multiple
    for k in range(start[block, 1], start[block + 1, 1]):
        result[rows[k]] += value[k] * x[columns[k]]


@summing
def add_transposed(matrix: Runs, chosen: np.ndarray, x: np.ndarray, result: np.ndarray) -> None:
    block, (start, runs, rows, columns, value) = chosen[0], matrix
    for k in range(start[block, 0], start[block + 1, 0]):
        place, length, row, column = runs[k, 0], runs[k, 1], runs[k, 2], runs[k, 3]
        if runs[k, 4]:
            for i in range(length):
                result[column + i] += value[place + i] * x[row + i]
        else:
            total = 0.0
            for i in range(length):
                total += value[place + i] * x[row + i]
            result[column] += total
    for k in range(start[block, 1], start[block + 1, 1]):
        result[columns[k]] += value[k] * x[rows[k]]
