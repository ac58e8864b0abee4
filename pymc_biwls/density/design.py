"""The columns of a likelihood's predictors, laid out for a pass that stays in cache."""

import copy
from collections.abc import Sequence
from functools import cached_property
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse as sp

from pymc_biwls.matrices import Matrix, compact, symmetric
from pymc_biwls.regression import Predictor

BLOCK = 256
"""Rows in a block: with a few dozen columns, a block fits the first-level cache."""

_CHUNK = 16 * BLOCK
_MERGE_BELOW = 0.85  # the share of distinct rows under which merging repays its cost
_MERGE_SAMPLE = 20_000


def weight_pairs(predictors: int) -> list[tuple[int, int]]:
    """The order in which a row's weights are stored."""
    return list(combinations_with_replacement(range(predictors), 2))


class DesignArrays(NamedTuple):
    """What a pass reads."""

    dense: np.ndarray
    """(blocks, columns, BLOCK); predictor k has those from `dense_start[k]` up to the next."""
    dense_start: np.ndarray
    outcomes: np.ndarray
    """For each block, how often each row occurs, then each of its outcomes."""
    entry_start: np.ndarray
    """Where each block's sparse entries begin."""
    entry_slot: np.ndarray
    """`predictor * BLOCK + row within the block`"""
    entry_column: np.ndarray
    entry_value: np.ndarray


class Design:
    """Blocks of rows, with identical rows merged into one and counted.

    Given fewer rows than `model_rows`, each stands for an equal share of them.
    Columns are numbered with all predictors' dense columns first, then all their sparse ones.
    `is_shared` tells whether each predictor is the same in all rows, as a dispersion usually is.
    """

    def __init__(
        self, predictors: Sequence[Predictor], outcomes: Sequence[np.ndarray], model_rows: int
    ) -> None:
        dense = [column for predictor in predictors for column in predictor.dense]
        sparse = [predictor.sparse for predictor in predictors]
        self.model_rows = model_rows
        kept, counts = _distinct_rows([*dense, *outcomes], sparse)
        if sparse[0].shape[0] < model_rows:
            counts = counts * (model_rows / sparse[0].shape[0])
        if kept is not None:
            dense, outcomes = [x[kept] for x in dense], [y[kept] for y in outcomes]
            sparse = [matrix[kept] for matrix in sparse]
        self.rows = len(counts)
        self.dense = _in_blocks(dense, self.rows)
        self.outcomes = _in_blocks([counts, *outcomes], self.rows)
        self.dense_start = np.cumsum([0, *(len(predictor.dense) for predictor in predictors)])
        self.sparse = sparse
        self.sparse_start = len(dense) + np.cumsum([0, *(matrix.shape[1] for matrix in sparse)])
        self.columns = int(self.sparse_start[-1])
        self._lay_out_entries()
        self.is_shared = tuple(len(predictors) > 1 and x.is_constant() for x in predictors)

    def _lay_out_entries(self) -> None:
        parts = [matrix.tocoo() for matrix in self.sparse]
        row = np.concatenate([part.row for part in parts])
        slot = np.concatenate([k * BLOCK + part.row % BLOCK for k, part in enumerate(parts)])
        column = np.concatenate([self.sparse_start[k] + part.col for k, part in enumerate(parts)])
        # Neighbouring entries that add to one number would wait for each other: spread them out.
        position = np.concatenate(
            [np.arange(m.nnz) - np.repeat(m.indptr[:-1], np.diff(m.indptr)) for m in self.sparse]
        )
        order = np.lexsort((row % 32, position, row // BLOCK))
        self.arrays = DesignArrays(
            self.dense,
            self.dense_start,
            self.outcomes.reshape(len(self.dense), -1),
            np.searchsorted(row[order] // BLOCK, np.arange(len(self.dense) + 1)),
            slot[order].astype(np.uint32),
            column[order].astype(np.uint32),
            np.concatenate([part.data for part in parts]).astype(float)[order],
        )
        self.entries = len(order)

    @property
    def work(self) -> int:
        """The cost of a pass, in units of one dense entry."""
        return self.rows * (self.dense.shape[1] + 16 * len(self.sparse)) + 8 * self.entries

    def dense_columns(self) -> np.ndarray:
        """A copy, as (columns, rows)."""
        return _from_blocks(self.dense, np.arange(self.rows))

    def take(self, rows: np.ndarray) -> "Design":
        """The design in which `rows` stand for all of the rows."""
        part, outcomes = copy.copy(self), _from_blocks(self.outcomes, rows)
        outcomes[0] *= self.outcomes[:, 0].sum() / outcomes[0].sum()
        part.rows, part.sparse = len(rows), [matrix[rows] for matrix in self.sparse]
        part.dense = _in_blocks(list(_from_blocks(self.dense, rows)), len(rows))
        part.outcomes = _in_blocks(list(outcomes), len(rows))
        part._lay_out_entries()
        part.__dict__.pop("_compact", None)
        return part

    def gram(self, weights: np.ndarray) -> Matrix:
        """A'WA over the columns, for `weights` of shape (blocks, pairs of predictors, BLOCK)."""
        count = len(self.sparse)
        blocks: dict[tuple[int, int], Matrix] = {}  # each predictor's dense columns, then sparse
        for pair, (k, m) in enumerate(weight_pairs(count)):
            if (weight := weights[:, pair]).any() or k == m:
                blocks[k, m] = self._dense_product(k, m, weight)
                for one, other in {(k, m), (m, k)}:
                    if self.sparse[one].shape[1]:
                        weighted = self._compact[one].T * weight.ravel()[: self.rows]
                        columns = self._scaled(other, slice(None), 1.0)[:, : self.rows]
                        blocks[count + one, other] = weighted @ columns.T
                        blocks[count + one, count + other] = weighted @ self._compact[other]
        return symmetric(blocks, [*self.dense_start[:-1], *self.sparse_start])

    def plain_gram(self, crossed: bool = False) -> Matrix:
        """With one weight, in sum 1, on each row's predictors and, if `crossed`, their pairs."""
        weights = (
            np.array([[crossed or k == m] for k, m in weight_pairs(len(self.sparse))]) / self.rows
        )
        return self.gram(np.broadcast_to(weights, (len(self.dense), len(weights), BLOCK)))

    @cached_property
    def _compact(self) -> list[Matrix]:
        return list(map(compact, self.sparse))

    def _span(self, predictor: int) -> slice:
        return slice(self.dense_start[predictor], self.dense_start[predictor + 1])

    def _scaled(self, predictor: int, blocks: slice, scale: np.ndarray | float) -> np.ndarray:
        """Some blocks of a predictor's dense columns times `scale`, as (columns, rows)."""
        part = self.dense[blocks, self._span(predictor)].transpose(1, 0, 2)
        return np.multiply(part, scale, order="C").reshape(len(part), part.shape[1] * BLOCK)

    def _dense_product(self, k: int, m: int, weight: np.ndarray) -> np.ndarray:
        total = np.zeros((np.diff(self.dense_start)[k], np.diff(self.dense_start)[m]))
        for first in range(0, len(self.dense), _CHUNK // BLOCK):
            blocks = slice(first, first + _CHUNK // BLOCK)
            if k == m:
                half = self._scaled(k, blocks, np.sqrt(np.maximum(weight[blocks], 0)))
                total += half @ half.T  # NumPy sees the transpose and uses a symmetric product
            else:
                total += self._scaled(k, blocks, weight[blocks]) @ self._scaled(m, blocks, 1.0).T
        return total


def _in_blocks(columns: Sequence[np.ndarray], rows: int) -> np.ndarray:
    blocks = np.zeros((-(-rows // BLOCK), len(columns), BLOCK))
    # A chunk of rows at a time, so that a row-major source is read from memory once.
    for first in range(0, rows, _CHUNK):
        whole, rest = divmod(min(_CHUNK, rows - first), BLOCK)
        block, last = first // BLOCK, first + whole * BLOCK
        for position, column in enumerate(columns):
            blocks[block : block + whole, position] = column[first:last].reshape(whole, BLOCK)
            if rest:
                blocks[-1, position, :rest] = column[last:]
    return blocks


def _from_blocks(blocks: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return blocks[rows // BLOCK, :, rows % BLOCK].T


def _distinct_rows(
    dense: Sequence[np.ndarray], sparse: Sequence[sp.csr_array]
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

    if rows <= BLOCK:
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
