"""Consecutive draws of one chain."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

STATISTICS = {
    "accept": np.float64,
    "accepted": np.float64,
    "substeps": np.int64,
    "numerical_failures": np.int64,
    "diverging": bool,
    "energy": np.float64,
}
"""The columns of `Batch.statistics`, with the types under which users get them."""

_TINY = np.finfo(float).tiny


class Batch(NamedTuple):
    coordinates: np.ndarray
    statistics: np.ndarray
    head_gradients: np.ndarray
    """Of the whitened log density, for the warm-up."""
    path_accept: np.ndarray
    """What `accept` would be without the test of the light rows, which finer paths cannot help."""

    @classmethod
    def empty(cls, draws: int, size: int, head: int = 0) -> Batch:
        return cls(*(np.empty((draws, width)) for width in (size, len(STATISTICS), head, 1)))

    @property
    def draws(self) -> int:
        return len(self.coordinates)

    def statistic(self, name: str) -> np.ndarray:
        return self.statistics[:, list(STATISTICS).index(name)].astype(STATISTICS[name])

    def part(self, rows: slice) -> Batch:
        return Batch(*(field[rows] for field in self))


def joined(batches: Sequence[Batch]) -> Batch:
    return Batch(*map(np.concatenate, zip(*batches, strict=True)))


def largest_noise(draws: np.ndarray) -> float:
    """About the largest sampling error among the columns' correlations, or their relative sds."""
    return np.sqrt(2 * np.log(draws.shape[1] + 1) / len(draws))


def mobility(draws: np.ndarray, variances: np.ndarray | None = None) -> np.ndarray:
    """One minus each column's correlation from draw to draw."""
    jumps = (np.diff(draws, axis=0) ** 2).mean(axis=0) / 2
    return jumps / np.maximum(draws.var(axis=0) if variances is None else variances, _TINY)
