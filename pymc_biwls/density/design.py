"""The columns of a likelihood's predictors, laid out for a pass that stays in cache."""

from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse as sp

from pymc_biwls.density.columns import BLOCK, BorrowedColumns, ColumnsByRow, Rows, StoredColumns
from pymc_biwls.density.gram import Gram
from pymc_biwls.density.runs import SHORTEST_RUN, Runs, in_lanes, order_for_runs
from pymc_biwls.families.expansion import weight_pairs
from pymc_biwls.matrices import Matrix
from pymc_biwls.regression import Predictor
from pymc_biwls.sparse_cholesky import Sparse, for_routines

_MERGE_BELOW = 0.85  # the share of distinct rows under which merging repays its cost
_MERGE_SAMPLE = 20_000
_CHUNK_ENTRIES = 2**17, 2**19  # a few megabytes, on which Python's share of the work is small
_LEAST_CHUNKS = 16  # so that the threads' copies stay small beside a borrowed design
# Columns of a predictor. Few rows would crowd a part of the cache, and a block of 512 fills it.
_BY_ROW_FROM = 64, 512
_WORTH_SORTING = 16 * SHORTEST_RUN  # lone entries, which a thousand draws read in a millisecond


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
    def entries(self) -> Runs:
        """The sparse columns, on the rows `predictor * BLOCK + row within the block`."""
        return _as_runs(self.sparse, self.dense.count)

    @cached_property
    def stacked_sparse(self) -> Sparse:
        """For reading single rows: one predictor's after another's, or none without entries."""
        if not any(matrix.nnz for matrix in self.sparse):
            return for_routines(sp.csr_array((0, 0)))
        nothing = sp.csr_array((0, self.dense.count))
        return for_routines(sp.block_diag([nothing, *self.sparse], "csr"))

    def stored(self) -> Design:
        if not self.is_borrowed:
            return self
        whole = self.part(slice(0, self.rows))
        if np.diff(self.dense_start).max() > np.clip(self.rows, *_BY_ROW_FROM):
            whole.dense = ColumnsByRow.in_place_of(whole.dense)
        return whole

    def sorted_for_runs(self) -> Design:
        """With the rows in another order, if a pass then reads the sparse columns faster."""
        if len(self.entries.row) < _WORTH_SORTING:
            return self
        order = order_for_runs(self.sparse)
        entries = _as_runs([matrix[order] for matrix in self.sparse], self.dense.count)
        if entries.cost >= self.entries.cost:
            return self
        whole = self.part(order)
        whole.entries, whole.model_rows = entries, self.model_rows
        return whole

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
        """A'WA. A borrowed design is stored a chunk at a time, by a function like `map`."""
        if self.is_borrowed:
            weighted = StoredColumns(weights)
            return sum(each(lambda x: self.part(x).gram(weighted.take(x).blocks), self.chunks()))
        return self._gram(weights)

    def gram_root(self, weights: np.ndarray) -> np.ndarray:
        return self._gram.root(weights)

    @cached_property
    def _gram(self) -> Gram:
        return Gram(self.dense, self.dense_start, self.sparse)

    def plain_gram(self, crossed: bool = False) -> Matrix:
        """With one weight, in sum 1, on each row's predictors and, if `crossed`, their pairs."""
        weights = (
            np.array([[crossed or k == m] for k, m in weight_pairs(len(self.sparse))]) / self.rows
        )
        return self.gram(np.broadcast_to(weights, (self.blocks, len(weights), BLOCK)))

    def _span(self, predictor: int) -> slice:
        return slice(self.dense_start[predictor], self.dense_start[predictor + 1])


def _as_runs(sparse: Sequence[sp.csr_array], offset: int) -> Runs:
    nothing = np.arange(0)
    parts = [(nothing, nothing, nothing, nothing)]
    for k, matrix in enumerate(sparse):
        if matrix.nnz:
            row, column, value = in_lanes(matrix)
            parts.append((row // BLOCK, k * BLOCK + row % BLOCK, offset + column, value))
        offset += matrix.shape[1]
    block, row, column, value = map(np.concatenate, zip(*parts, strict=True))
    return Runs.found(block, row, column, value, -(-sparse[0].shape[0] // BLOCK))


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
