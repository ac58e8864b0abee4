"""A'WA for the columns of a stored design, by whichever products suit their sizes."""

from functools import cache, cached_property

import numpy as np
import scipy.sparse as sp

from pymc_biwls.compat.csr import CSR
from pymc_biwls.density.columns import BLOCK, CHUNK, StoredColumns
from pymc_biwls.families.expansion import weight_pairs
from pymc_biwls.matrices import (
    Matrix,
    compact,
    from_entries,
    is_small,
    rows_scaled,
    symmetric,
    within_groups,
)

_FEW_PAIRS = 3e5  # of entries in the same row, which take about a millisecond


class Gram:
    """Columns are numbered as in a `Design`. Weights are (blocks, pairs of predictors, BLOCK)."""

    def __init__(
        self, dense: StoredColumns, dense_start: np.ndarray, sparse: list[sp.csr_array]
    ) -> None:
        self._dense, self._dense_start, self._sparse = dense, dense_start, sparse
        self._rows, self._predictors = sparse[0].shape[0], len(sparse)
        sizes = [*np.diff(dense_start), *(matrix.shape[1] for matrix in sparse)]
        self._owners = np.repeat(np.arange(len(sizes)) % len(sparse), sizes)
        self._columns = len(self._owners)

    def __call__(self, weights: np.ndarray) -> Matrix:
        """A softmax may give one weight for each predictor, as `many_classes.py` describes."""
        count, has_sparse = self._predictors, self._columns > self._dense.count
        if weights.shape[1] == count > 1:
            return self._of_softmax(weights)
        if has_sparse and self._has_few_pairs:
            columns = self._all_by_row
            return compact(columns.T @ (self._by_row_weights(weights) @ columns))
        if (count > 1 or has_sparse) and is_small(self._columns, self._rows):
            return self._of_small(weights)
        blocks: dict[tuple[int, int], Matrix] = {  # each predictor's dense columns, then all sparse
            (k, m): self._dense_product(k, m, weights[:, pair])
            for pair, (k, m) in enumerate(weight_pairs(count))
            if k == m or weights[:, pair].any()
        }
        if has_sparse:
            columns = self._sparse_by_row
            weighted = columns.T @ self._by_row_weights(weights)
            for k in np.flatnonzero(np.diff(self._dense_start)).tolist():
                own = weighted[:, k::count] if count > 1 else weighted
                blocks[count, k] = own @ self._dense.matrix(self._span(k))[:, : self._rows].T
            blocks[count, count] = compact(weighted @ columns)
        return symmetric(blocks, [*self._dense_start, self._columns])

    def root(self, weights: np.ndarray) -> np.ndarray:
        """An R with a row for each predictor of each row, whose R'R is the Gram matrix."""
        values, vectors = np.linalg.eigh(self._row_weights(weights))
        roots = vectors * np.sqrt(abs(values))[:, None]
        return np.vstack([self._side_by_side.T * root[self._owners].T for root in roots.T])

    def _of_softmax(self, weights: np.ndarray) -> Matrix:
        totals = np.maximum(weights.sum(axis=1, keepdims=True), 1e-300)
        own, shared = (self._of_scaled(x) for x in (np.sqrt(weights), weights / np.sqrt(totals)))
        return within_groups(own, self._owners) - shared

    def _of_scaled(self, scales: np.ndarray) -> Matrix:
        """Of all the columns side by side, each times its predictor's `scales`."""
        width = self._dense.count
        dense = StoredColumns(self._dense.blocks * scales[:, self._owners[:width]])
        columns = dense.matrix()[:, : self._rows]
        blocks: dict[tuple[int, int], Matrix] = {(0, 0): columns @ columns.T}
        if self._columns > width:
            by_row = StoredColumns(scales).matrix()[:, : self._rows].T.ravel()
            scaled = rows_scaled(self._sparse_by_row, by_row)
            starts = scaled.indptr[:: self._predictors].copy()
            sparse = CSR((scaled.data, scaled.indices, starts), (self._rows, scaled.shape[1]))
            blocks |= {(1, 0): sparse.T @ columns.T, (1, 1): compact(sparse.T @ sparse)}
        return symmetric(blocks, [0, width, self._columns])

    def _of_small(self, weights: np.ndarray) -> np.ndarray:
        """With one product for each predictor, where one for each pair would be mostly overhead."""
        columns, owners = self._side_by_side, self._owners
        weights = weights.transpose(1, 0, 2).reshape(weights.shape[1], -1)[:, : self._rows]
        gram = np.empty((self._columns, self._columns))
        for k, own in enumerate(_pair_places(self._predictors)):
            gram[owners == k] = columns[owners == k] @ (columns * weights[own[owners]]).T
        return gram

    @cached_property
    def _side_by_side(self) -> np.ndarray:
        sparse = (matrix.T.toarray() for matrix in self._sparse)
        return np.vstack([self._dense.matrix()[:, : self._rows], *sparse])

    def _row_weights(self, weights: np.ndarray) -> np.ndarray:
        """(rows, predictors, predictors)"""
        by_row = weights.transpose(0, 2, 1).reshape(-1, weights.shape[1])
        return by_row[: self._rows, _pair_places(self._predictors)]

    def _by_row_weights(self, weights: np.ndarray) -> CSR:
        """The block-diagonal W, with a row for each predictor of each row."""
        count, size = self._predictors, self._predictors * self._rows
        places = np.arange(size).reshape(-1, count).repeat(count, axis=0).ravel()
        start = np.arange(0, len(places) + 1, count)
        return CSR((self._row_weights(weights).ravel(), places, start), (size, size))

    @cached_property
    def _sparse_by_row(self) -> CSR:
        """The sparse columns, with the rows of `_by_row_weights`."""
        count, offset, parts = self._predictors, 0, []
        for k, matrix in enumerate(self._sparse):
            row = np.arange(k, count * self._rows, count).repeat(np.diff(matrix.indptr))
            parts.append((matrix.data.astype(float), row, offset + matrix.indices))
            offset += matrix.shape[1]
        entries, rows, columns = map(np.concatenate, zip(*parts, strict=True))
        return from_entries(entries, rows, columns, (count * self._rows, offset))

    @cached_property
    def _all_by_row(self) -> CSR:
        rows, width = self._rows, self._dense.count
        start = np.append(np.arange(rows)[:, None] * width + self._dense_start[:-1], rows * width)
        entries, shape = self._dense.matrix()[:, :rows].T.ravel(), (len(start) - 1, self._columns)
        dense, sparse = (entries, np.tile(np.arange(width), rows), start), self._sparse_by_row
        return CSR(dense, shape) + CSR((sparse.data, sparse.indices + width, sparse.indptr), shape)

    @property
    def _has_few_pairs(self) -> bool:
        """Whether one sparse product of all the columns costs less than joining several."""
        entries = self._rows * self._dense.count + self._sparse_by_row.nnz
        return entries**2 < _FEW_PAIRS * self._rows

    def _span(self, predictor: int) -> slice:
        return slice(*self._dense_start[predictor : predictor + 2])

    def _dense_product(self, k: int, m: int, weights: np.ndarray) -> np.ndarray:
        total = np.zeros(np.diff(self._dense_start)[[k, m]])
        for first in range(0, self._rows, CHUNK):
            rows = slice(first, first + CHUNK)
            columns, weight = self._dense.take(rows), weights[first // BLOCK : rows.stop // BLOCK]
            if k == m and weight.min() >= 0:
                half = columns.matrix(self._span(k), np.sqrt(weight))
                total += half @ half.T  # NumPy sees the transpose and uses a symmetric product
            else:
                total += columns.matrix(self._span(k), weight) @ columns.matrix(self._span(m)).T
        return total


@cache
def _pair_places(predictors: int) -> np.ndarray:
    """For each two predictors, the place of their weight among a row's."""
    places = np.zeros((predictors, predictors), dtype=int)
    for place, (k, m) in enumerate(weight_pairs(predictors)):
        places[k, m] = places[m, k] = place
    return places
