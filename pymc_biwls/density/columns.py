"""Columns of numbers: copied into blocks, which a pass reads fastest, or left where they are."""

import math
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from pymc_biwls.compat import address_of
from pymc_biwls.native.routine import bind, loop, number_at

BLOCK = 256
"""Rows in a block: with a few dozen columns, a block fits the first-level cache."""

CHUNK = 16 * BLOCK
"""Rows that NumPy takes at a time, so that a row-major source is read from memory once."""

LINE = 8
"""Numbers in a cache line."""

_READABLE = [np.dtype(x) for x in (np.float64, np.float32, np.int64, np.bool_)]

Rows = slice | np.ndarray
"""A slice begins at a block's first row."""


def aligned_zeros(*shape: int) -> np.ndarray:
    """From the start of a cache line, as a vector that spans two takes twice as long to read."""
    room = np.zeros(math.prod(shape) + LINE)
    return room[-address_of(room) // room.itemsize % LINE :][: math.prod(shape)].reshape(shape)


class StoredColumns:
    """`blocks` is (blocks, columns, BLOCK), padded with zeros."""

    def __init__(self, memory: np.ndarray) -> None:
        self.memory, self.count = memory, memory.shape[1]

    @property
    def blocks(self) -> np.ndarray:
        return self.memory

    @classmethod
    def of(cls, columns: Sequence[np.ndarray] | np.ndarray, rows: int) -> StoredColumns:
        blocks = aligned_zeros(-(-rows // BLOCK), len(columns), BLOCK)
        for first in range(0, rows, CHUNK):
            whole, rest = divmod(min(CHUNK, rows - first), BLOCK)
            block, last = first // BLOCK, first + whole * BLOCK
            for position, column in enumerate(columns):
                blocks[block : block + whole, position] = column[first:last].reshape(whole, BLOCK)
                if rest:
                    blocks[-1, position, :rest] = column[last:]
        return cls(blocks)

    def take(self, rows: Rows) -> StoredColumns:
        if isinstance(rows, slice):
            return type(self)(self.memory[rows.start // BLOCK : -(-rows.stop // BLOCK)])
        return StoredColumns.of(self.blocks[rows // BLOCK, :, rows % BLOCK].T, len(rows))

    def matrix(self, columns: slice = slice(None), scale: np.ndarray | float = 1.0) -> np.ndarray:
        """A copy, as (columns, padded rows), times a `scale` of shape (blocks, BLOCK)."""
        part = self.blocks[:, columns].transpose(1, 0, 2)
        return np.multiply(part, scale, order="C").reshape(len(part), part.shape[1] * BLOCK)


class ColumnsByRow(StoredColumns):
    """Columns too many for a block to stay in cache, in `memory` of (blocks, BLOCK, columns)."""

    def __init__(self, memory: np.ndarray) -> None:
        self.memory, self.count = memory, memory.shape[2]

    @classmethod
    def in_place_of(cls, stored: StoredColumns) -> ColumnsByRow:
        """It takes over the memory of `stored`."""
        memory = stored.memory.reshape(-1, BLOCK, stored.count)
        for old, new in zip(stored.memory, memory, strict=True):
            new[:] = old.T
        return cls(memory)

    @property
    def blocks(self) -> np.ndarray:
        return self.memory.mT

    def take(self, rows: Rows) -> StoredColumns:
        if isinstance(rows, slice):
            return super().take(rows)
        memory = aligned_zeros(-(-len(rows) // BLOCK), BLOCK, self.count)
        source, target = (x.reshape(-1, self.count) for x in (self.memory, memory))
        source.take(rows, axis=0, out=target[: len(rows)], mode="clip")  # which needs no buffer
        return ColumnsByRow(memory)

    def matrix(self, columns: slice = slice(None), scale: np.ndarray | float = 1.0) -> np.ndarray:
        part = self.memory[..., columns] * np.expand_dims(scale, -1)
        return part.reshape(len(part) * BLOCK, part.shape[2]).T


class BorrowedColumns:
    """The user's own memory, which may be mapped from a file."""

    def __init__(self, columns: Sequence[np.ndarray]) -> None:
        self._columns = [x if x.dtype in _READABLE else x.astype(float) for x in columns]
        self.count = len(columns)

    def __reduce__(self) -> tuple:
        """Without the addresses."""
        return BorrowedColumns, (self._columns,)

    def take(self, rows: Rows) -> StoredColumns:
        if not isinstance(rows, slice):
            return StoredColumns.of([column[rows] for column in self._columns], len(rows))
        if all(len(x) == rows.stop - rows.start for x in self._columns):  # needs no compiler
            return StoredColumns.of(self._columns, rows.stop - rows.start)
        blocks = aligned_zeros(-(-(rows.stop - rows.start) // BLOCK), self.count, BLOCK)
        bind(load_blocks, self.table, np.array([rows.start, rows.stop]), blocks)()
        return StoredColumns(blocks)

    @cached_property
    def table(self) -> np.ndarray:
        """For compiled code: each column's address, stride and type. It keeps nothing alive."""
        places = [(x.ctypes.data, *x.strides, _READABLE.index(x.dtype)) for x in self._columns]
        return np.array(places, dtype=np.int64).reshape(-1, 3)


@loop
def _entry(table: np.ndarray, column: int, row: int) -> float:
    address, kind = table[column, 0] + row * table[column, 1], table[column, 2]
    if kind == 0:
        return number_at(address, np.float64)
    if kind == 1:
        return number_at(address, np.float32)
    return number_at(address, np.int64) if kind == 2 else 1.0 * number_at(address, np.uint8)


@loop
def gather(table: np.ndarray, column: int, rows: np.ndarray, target: np.ndarray) -> None:
    """Copy a column's entries in some `rows`, whose waits for memory overlap in so short a loop."""
    address, stride = table[column, 0], table[column, 1]
    if table[column, 2] == 0:
        for i in range(len(rows)):
            target[i] = number_at(address + rows[i] * stride, np.float64)
    else:
        for i in range(len(rows)):
            target[i] = _entry(table, column, rows[i])


@loop
def load_blocks(table: np.ndarray, rows: np.ndarray, blocks: np.ndarray) -> None:
    """Copy the rows from `rows[0]` up to `rows[1]`."""
    for first in range(rows[0], rows[1], BLOCK):
        count, block = min(BLOCK, rows[1] - first), blocks[(first - rows[0]) // BLOCK]
        for column in range(len(block)):
            target = block[column]
            address, stride = table[column, 0] + first * table[column, 1], table[column, 1]
            if table[column, 2] == 0:
                for i in range(count):
                    target[i] = number_at(address + i * stride, np.float64)
            else:
                for i in range(count):
                    target[i] = _entry(table, column, first + i)
