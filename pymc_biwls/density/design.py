"""The columns of a likelihood's predictors, laid out for a pass that stays in cache."""

from collections.abc import Callable, Sequence
from functools import cache, cached_property, lru_cache
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse as sp

from pymc_biwls.compat.csr import CSR
from pymc_biwls.density.columns import BLOCK, CHUNK, BorrowedColumns, Rows, StoredColumns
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
from pymc_biwls.regression import Predictor
from pymc_biwls.sparse_cholesky import Sparse, for_routines

_MERGE_BELOW = 0.85  # the share of distinct rows under which merging repays its cost
_MERGE_SAMPLE = 20_000
_CHUNK_ENTRIES = 2**17, 2**19  # a few megabytes, on which Python's share of the work is small
_FEW_PAIRS = 3e5  # of entries in the same row, which take about a millisecond
_GOLDEN = 0.618  # whose multiples fall evenly between 0 and 1
_LEAST_CHUNKS = 16  # so that the threads' copies stay small beside a borrowed design


class SparseEntries(NamedTuple):
    """The sparse columns, as a pass reads them."""

    start: np.ndarray
    """Where each block's begin."""
    slot: np.ndarray
    """`predictor * BLOCK + row within the block`"""
    column: np.ndarray
    value: np.ndarray


class Design:
    """Rows of columns, with identical rows merged into one and counted.

    Given fewer rows than `model_rows`, each stands for an equal share of them.
    Columns are numbered with all predictors' dense columns first, then all their sparse ones:
    predictor k has those from `dense_start[k]`, and from `sparse_start[k]`, up to the next.
    `outcomes` begin with how often each row occurs.
    `is_shared` tells whether each predictor is the same in all rows, as a dispersion usually is.

    The columns are borrowed until `stored` copies them.
    """

    def __init__(
        self,
        predictors: Sequence[Predictor],
        outcomes: Sequence[np.ndarray],
        model_rows: int,
        may_merge: bool = True,
    ) -> None:
        dense = [column for predictor in predictors for column in predictor.dense]
        sparse = [predictor.sparse for predictor in predictors]
        kept, counts = _distinct_rows([*dense, *outcomes], sparse, may_merge)
        if sparse[0].shape[0] < model_rows:
            counts = counts * (model_rows / sparse[0].shape[0])
        if kept is not None:
            dense, outcomes = [x[kept] for x in dense], [y[kept] for y in outcomes]
            sparse = [matrix[kept] for matrix in sparse]
        self.rows, self.model_rows, self.sparse = len(counts), model_rows, sparse
        self.dense: Any = BorrowedColumns(dense)
        self.outcomes: Any = BorrowedColumns([counts, *outcomes])
        self.dense_start = np.cumsum([0, *(len(predictor.dense) for predictor in predictors)])
        self.sparse_start = len(dense) + np.cumsum([0, *(matrix.shape[1] for matrix in sparse)])
        self.columns = int(self.sparse_start[-1])
        self.is_shared = tuple(len(predictors) > 1 and x.is_constant() for x in predictors)

    @property
    def is_borrowed(self) -> bool:
        return isinstance(self.dense, BorrowedColumns)

    @property
    def blocks(self) -> int:
        return -(-self.rows // BLOCK)

    @cached_property
    def work(self) -> int:
        """The cost of a pass, in units of one dense entry."""
        entries = sum(matrix.nnz for matrix in self.sparse)
        return self.rows * (self.dense.count + 16 * len(self.sparse)) + 8 * entries

    @cached_property
    def entries(self) -> SparseEntries:
        filled = [(k, matrix) for k, matrix in enumerate(self.sparse) if matrix.nnz]
        if not filled:
            nothing = np.zeros(0, np.uint32)
            return SparseEntries(np.zeros(self.blocks + 1, int), nothing, nothing, np.zeros(0))
        parts = [(k, matrix.tocoo()) for k, matrix in filled]
        row = np.concatenate([part.row for _, part in parts])
        slot = np.concatenate([k * BLOCK + part.row % BLOCK for k, part in parts])
        column = np.concatenate([self.sparse_start[k] + part.col for k, part in parts])
        order = _spread_out(row // BLOCK, column.astype(int))
        return SparseEntries(
            np.searchsorted(row[order] // BLOCK, np.arange(self.blocks + 1)),
            slot[order].astype(np.uint32),
            column[order].astype(np.uint32),
            np.concatenate([part.data for _, part in parts]).astype(float)[order],
        )

    @cached_property
    def stacked_sparse(self) -> Sparse:
        """For reading single rows: one predictor's after another's, or none without entries."""
        if not any(matrix.nnz for matrix in self.sparse):
            return for_routines(sp.csr_array((0, 0)))
        nothing = sp.csr_array((0, self.dense.count))
        return for_routines(sp.block_diag([nothing, *self.sparse], "csr"))

    def stored(self) -> Design:
        return self.part(slice(0, self.rows)) if self.is_borrowed else self

    def part(self, rows: Rows) -> Design:
        """Some of the rows, stored."""
        part = Design.__new__(Design)
        part.dense_start, part.sparse_start = self.dense_start, self.sparse_start
        part.columns, part.is_shared = self.columns, self.is_shared
        part.dense, part.outcomes = self.dense.take(rows), self.outcomes.take(rows)
        part.rows = rows.stop - rows.start if isinstance(rows, slice) else len(rows)
        part.sparse, part.model_rows = self.sparse, self.model_rows
        if isinstance(rows, np.ndarray) or part.rows < self.rows:
            part.sparse = [x[rows] if x.shape[1] else _no_columns(part.rows) for x in self.sparse]
            part.model_rows = round(part.outcomes.blocks[:, 0].sum())
        return part

    def weighted(self, rows: np.ndarray, weights: np.ndarray) -> Design:
        """Some of the rows, each counted so many times more."""
        part = self.part(rows)
        part.outcomes.blocks[:, :1] *= StoredColumns.of([weights], len(rows)).blocks
        part.model_rows = round(part.outcomes.blocks[:, 0].sum())
        return part

    def standing_for_all(self, rows: np.ndarray) -> Design:
        """The design in which `rows` stand for all of the rows."""
        share = self.outcomes.take(rows).blocks[:, 0].sum() / self.model_rows
        return self.weighted(rows, np.full(len(rows), 1 / share))

    @staticmethod
    def joined(designs: Sequence[Design]) -> Design:
        """The rows of stored designs that have the same columns."""
        whole = designs[0].part(np.arange(0))
        whole.rows, whole.model_rows = np.sum([(x.rows, x.model_rows) for x in designs], 0).tolist()
        by_design = ([y.matrix()[:, : x.rows] for y in (x.dense, x.outcomes)] for x in designs)
        whole.dense, whole.outcomes = (
            StoredColumns.of(np.hstack(x), whole.rows) for x in zip(*by_design, strict=True)
        )
        by_predictor = zip(*(x.sparse for x in designs), strict=True)
        whole.sparse = [sp.vstack(matrices, format="csr") for matrices in by_predictor]
        return whole

    @property
    def nbytes(self) -> int:
        """About, once it is stored."""
        entries = sum(matrix.nnz for matrix in self.sparse)
        return 8 * (self.rows * (self.dense.count + self.outcomes.count) + 2 * entries)

    def chunks(self, width: int = 0) -> list[slice]:
        """Of the rows, for work that holds each one's dense columns and `width` more numbers."""
        share = self.rows * self.dense.count // _LEAST_CHUNKS if self.is_borrowed else np.inf
        entries = int(np.clip(share, *_CHUNK_ENTRIES))
        size = BLOCK * max(4, entries // BLOCK // (self.dense.count + width + 1))
        return [slice(first, min(first + size, self.rows)) for first in range(0, self.rows, size)]

    def predictors(self, multipliers: np.ndarray) -> np.ndarray:
        """(predictors, points, rows), for `multipliers` of shape (points, columns)."""
        by_block = np.empty((len(self.sparse), len(multipliers), self.blocks, BLOCK))
        found = by_block.reshape(*by_block.shape[:2], -1)[..., : self.rows]
        for k, matrix in enumerate(self.sparse):
            span, own = self._span(k), by_block[k].transpose(1, 0, 2)
            np.matmul(multipliers[:, span], self.dense.blocks[:, span], out=own)
            if matrix.nnz:
                found[k] += (matrix @ multipliers[:, slice(*self.sparse_start[k : k + 2])].T).T
        return found

    def column_scores(self, scores: np.ndarray) -> np.ndarray:
        """From the rows', of shape (predictors, rows)."""
        padded = StoredColumns.of(scores, self.rows).blocks
        dense = [
            np.einsum("bci,bi->c", self.dense.blocks[:, self._span(k)], padded[:, k])
            for k in range(len(scores))
        ]
        return np.concatenate([*dense, *(x @ m for x, m in zip(scores, self.sparse, strict=True))])

    def gram(self, weights: np.ndarray, each: Callable = map) -> Matrix:
        """A'WA over the columns, for `weights` of shape (blocks, pairs of predictors, BLOCK).

        A softmax may give one weight for each predictor, as `many_classes.py` describes.
        A borrowed design is stored a chunk at a time, by a function like `map`.
        """
        if self.is_borrowed:
            weighted = StoredColumns(weights)
            return sum(each(lambda x: self.part(x).gram(weighted.take(x).blocks), self.chunks()))
        count, has_sparse = len(self.sparse), self.columns > self.dense.count
        if weights.shape[1] == count > 1:
            return self._softmax_gram(weights)
        if has_sparse and self._has_few_pairs:
            columns = self._all_by_row
            return compact(columns.T @ (self._by_row_weights(weights) @ columns))
        if (count > 1 or has_sparse) and is_small(self.columns, self.rows):
            return self._small_gram(weights)
        blocks: dict[tuple[int, int], Matrix] = {  # each predictor's dense columns, then all sparse
            (k, m): self._dense_product(k, m, weights[:, pair])
            for pair, (k, m) in enumerate(weight_pairs(count))
            if k == m or weights[:, pair].any()
        }
        if has_sparse:
            columns = self._sparse_by_row
            weighted = columns.T @ self._by_row_weights(weights)
            for k in np.flatnonzero(np.diff(self.dense_start)).tolist():
                own = weighted[:, k::count] if count > 1 else weighted
                blocks[count, k] = own @ self.dense.matrix(self._span(k))[:, : self.rows].T
            blocks[count, count] = compact(weighted @ columns)
        return symmetric(blocks, [*self.dense_start, self.columns])

    def _softmax_gram(self, weights: np.ndarray) -> Matrix:
        sizes = [*np.diff(self.dense_start), *np.diff(self.sparse_start)]
        owners = np.repeat(np.arange(len(sizes)) % len(self.sparse), sizes)
        totals = np.maximum(weights.sum(axis=1, keepdims=True), 1e-300)
        own, shared = (self._scaled_gram(x) for x in (np.sqrt(weights), weights / np.sqrt(totals)))
        return within_groups(own, owners) - shared

    def _scaled_gram(self, scales: np.ndarray) -> Matrix:
        """Of all the columns side by side, each times its predictor's `scales`."""
        owners = np.arange(len(self.sparse)).repeat(np.diff(self.dense_start))
        dense = StoredColumns(self.dense.blocks * scales[:, owners]).matrix()[:, : self.rows]
        blocks: dict[tuple[int, int], Matrix] = {(0, 0): dense @ dense.T}
        if self.columns > self.dense.count:
            by_row = StoredColumns(scales).matrix()[:, : self.rows].T.ravel()
            scaled = rows_scaled(self._sparse_by_row, by_row)
            starts = scaled.indptr[:: len(self.sparse)].copy()
            sparse = CSR((scaled.data, scaled.indices, starts), (self.rows, scaled.shape[1]))
            blocks |= {(1, 0): sparse.T @ dense.T, (1, 1): compact(sparse.T @ sparse)}
        return symmetric(blocks, [0, self.dense.count, self.columns])

    def _small_gram(self, weights: np.ndarray) -> np.ndarray:
        """With one product for each predictor, where one for each pair would be mostly overhead."""
        columns, owners, pairs = self._side_by_side
        weights = weights.transpose(1, 0, 2).reshape(weights.shape[1], -1)[:, : self.rows]
        gram = np.empty((self.columns, self.columns))
        for k, own in enumerate(pairs):
            gram[owners == k] = columns[owners == k] @ (columns * weights[own[owners]]).T
        return gram

    def gram_root(self, weights: np.ndarray) -> np.ndarray:
        """An R with a row for each predictor of each row, whose R'R is `gram`."""
        columns, owners, _ = self._side_by_side
        values, vectors = np.linalg.eigh(self._row_weights(weights))
        roots = vectors * np.sqrt(abs(values))[:, None]
        return np.vstack([columns.T * root[owners].T for root in roots.T])

    @cached_property
    def _side_by_side(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """All the columns, each one's predictor, and the place of each pair's weights."""
        parts = self.dense.matrix()[:, : self.rows], *(x.T.toarray() for x in self.sparse)
        count, sizes = len(self.sparse), [*np.diff(self.dense_start), *np.diff(self.sparse_start)]
        return np.vstack(parts), np.repeat(np.arange(2 * count) % count, sizes), _pair_places(count)

    def plain_gram(self, crossed: bool = False) -> Matrix:
        """With one weight, in sum 1, on each row's predictors and, if `crossed`, their pairs."""
        weights = (
            np.array([[crossed or k == m] for k, m in weight_pairs(len(self.sparse))]) / self.rows
        )
        return self.gram(np.broadcast_to(weights, (self.blocks, len(weights), BLOCK)))

    def _row_weights(self, weights: np.ndarray) -> np.ndarray:
        """(rows, predictors, predictors)"""
        by_row = weights.transpose(0, 2, 1).reshape(-1, weights.shape[1])
        return by_row[: self.rows, _pair_places(len(self.sparse))]

    def _by_row_weights(self, weights: np.ndarray) -> CSR:
        """The block-diagonal W, with a row for each predictor of each row."""
        count, size = len(self.sparse), len(self.sparse) * self.rows
        places = np.arange(size).reshape(-1, count).repeat(count, axis=0).ravel()
        start = np.arange(0, len(places) + 1, count)
        return CSR((self._row_weights(weights).ravel(), places, start), (size, size))

    @cached_property
    def _sparse_by_row(self) -> CSR:
        """The sparse columns, with the rows of `_by_row_weights`."""
        start, slot, column, value = self.entries
        count, (predictor, row) = len(self.sparse), np.divmod(slot.astype(int), BLOCK)
        row += BLOCK * np.arange(self.blocks).repeat(np.diff(start))
        shape = count * self.rows, self.columns - self.dense.count
        return from_entries(value, count * row + predictor, column - self.dense.count, shape)

    @cached_property
    def _all_by_row(self) -> CSR:
        count, width = len(self.sparse), self.dense.count
        start = np.append(np.arange(self.rows)[:, None] * width + self.dense_start[:-1], 0)
        start[-1], shape = self.rows * width, (count * self.rows, self.columns)
        entries = self.dense.matrix()[:, : self.rows].T.ravel()
        dense, sparse = (entries, np.tile(np.arange(width), self.rows), start), self._sparse_by_row
        return CSR(dense, shape) + CSR((sparse.data, sparse.indices + width, sparse.indptr), shape)

    @property
    def _has_few_pairs(self) -> bool:
        """Whether one sparse product of all the columns costs less than joining several."""
        entries = self.rows * self.dense.count + len(self.entries.value)
        return entries**2 < _FEW_PAIRS * self.rows

    def _span(self, predictor: int) -> slice:
        return slice(self.dense_start[predictor], self.dense_start[predictor + 1])

    def _dense_product(self, k: int, m: int, weights: np.ndarray) -> np.ndarray:
        total = np.zeros((np.diff(self.dense_start)[k], np.diff(self.dense_start)[m]))
        for first in range(0, self.rows, CHUNK):
            rows = slice(first, first + CHUNK)
            columns, weight = self.dense.take(rows), weights[first // BLOCK : rows.stop // BLOCK]
            if k == m and weight.min() >= 0:
                half = columns.matrix(self._span(k), np.sqrt(weight))
                total += half @ half.T  # NumPy sees the transpose and uses a symmetric product
            else:
                total += columns.matrix(self._span(k), weight) @ columns.matrix(self._span(m)).T
        return total


def _spread_out(block: np.ndarray, column: np.ndarray) -> np.ndarray:
    """An order by block, with each column's entries evenly apart: neighbours would add in turn."""
    order = np.argsort(keys := block * (column.max() + 1) + column, kind="stable")
    first = np.flatnonzero(np.diff(keys[order], prepend=-1))
    counts = np.diff(first, append=len(order))
    rank, stagger = np.arange(len(order)) - first.repeat(counts), column[order] * _GOLDEN % 0.99
    return order[np.argsort(block[order] + (rank + stagger) / counts.repeat(counts), kind="stable")]


@cache
def _pair_places(predictors: int) -> np.ndarray:
    """For each two predictors, the place of their weight among a row's."""
    places = np.zeros((predictors, predictors), dtype=int)
    for place, (k, m) in enumerate(weight_pairs(predictors)):
        places[k, m] = places[m, k] = place
    return places


@lru_cache(maxsize=4)
def _no_columns(rows: int) -> sp.csr_array:
    return sp.csr_array((rows, 0))


def _distinct_rows(
    dense: Sequence[np.ndarray], sparse: Sequence[sp.csr_array], may_merge: bool
) -> tuple[np.ndarray | None, np.ndarray]:
    """One index for each distinct row and how often it occurs; no indices if few rows repeat."""
    rows = sparse[0].shape[0]
    unmerged = None, np.broadcast_to(1.0, rows)

    def groups(subset: slice) -> np.ndarray:
        rng = np.random.default_rng(0)
        with np.errstate(all="ignore"):
            key = sum(rng.random() * np.clip(column[subset], -1e9, 1e9) for column in dense)
            key += sum((m @ rng.random(m.shape[1]))[subset] for m in sparse)
        return pd.factorize(key, use_na_sentinel=False)[0]

    if rows <= BLOCK or not may_merge:
        return unmerged
    if rows > 2 * _MERGE_SAMPLE:
        sample = groups(slice(None, None, rows // _MERGE_SAMPLE))
        if sample.max() > 0.995 * len(sample):
            return unmerged
    group = groups(slice(None))
    if group.max() >= _MERGE_BELOW * rows:
        return unmerged
    kept = np.empty(group.max() + 1, dtype=int)
    kept[group] = np.arange(rows)
    # Equal keys only suggest equal rows: a row that differs from its group's stands alone.
    twin = kept[group]
    differs = np.zeros(rows, dtype=bool)
    for column in dense:
        differs |= column != column[twin]
    for matrix in sparse:
        if matrix.nnz:
            differs |= np.diff((matrix != matrix[twin]).indptr) > 0
    counts = np.bincount(group[~differs], minlength=len(kept))
    alone = np.flatnonzero(differs)
    return np.concatenate([kept, alone]), np.concatenate([counts, np.ones(len(alone))])
