"""Sparse Cholesky factors, which drop small entries where fill-in would cost too much."""

import math
from collections.abc import Callable
from itertools import product
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.sparse.linalg import spilu

from pymc_biwls.compat.csr import CSR
from pymc_biwls.native.routine import bind, loop

LEAST_PIVOT = 1e-14
"""A squared pivot is held at this share of its diagonal entry: anything less is rounding error."""
NEXT = np.uint64(1)
"""Numba would make a float of an unsigned index plus a plain 1."""

_TOLERANCES = (0.0, 0.003, 0.01, 0.03, 0.1, 1.0)  # on an entry, as a partial correlation
_SHIFTS = (0.0, 0.001, 0.01, 0.1, 1.0, 100.0)  # of the diagonal, where dropping breaks a pivot
_DONE, _OVER_BUDGET, _BROKEN = range(3)
_SOLVED = 1e-14  # a squared residual, relative to the first
_MOST_ITERATIONS = 300


class Sparse(NamedTuple):
    """A CSR matrix for compiled code. A factor L is held as L', so each diagonal comes first."""

    start: np.ndarray
    column: np.ndarray
    entry: np.ndarray


def for_routines(matrix: sp.csr_array) -> Sparse:
    """A copy, because SciPy reorders a matrix's entries in place when it sees fit."""
    indices = matrix.indptr.astype(np.uint64), matrix.indices.astype(np.uint32)
    return Sparse(*indices, matrix.data.astype(float))


def fill_reducing_order(matrix: sp.csr_array) -> np.ndarray:
    """SuperLU's minimum degree, with the nearly full rows last, on which it would stall."""
    degrees = np.diff(matrix.indptr)
    is_full = degrees > 10 * np.sqrt(len(degrees))
    if not len(rest := np.flatnonzero(~is_full)):
        return np.arange(len(degrees))
    pattern = matrix[rest][:, rest]
    pattern.data[:] = 1e-9
    pattern = (pattern + sp.eye_array(len(rest))).tocsc()
    found = spilu(pattern, 0.5, permc_spec="MMD_AT_PLUS_A", options={"SymmetricMode": True})
    return np.append(rest[np.argsort(found.perm_c)], np.flatnonzero(is_full))


class Cholesky:
    """LL' = `matrix` or, if that would take more than `budget` multiply-adds, nearly so.

    `upper` is L'. The diagonal was multiplied by 1 + `shift` to keep the pivots positive.
    """

    def __init__(self, matrix: sp.csr_array, budget: float) -> None:
        size = matrix.shape[0]
        matrix.sum_duplicates()
        source, room = for_routines(matrix), 2 * size + int(min(budget, size**2 / 2))
        factor = Sparse(np.zeros(size + 1, np.uint64), np.empty(room, np.uint32), np.empty(room))
        settings, outcome = np.zeros(2), np.zeros(1, dtype=int)
        numbers, indices = np.empty((3, size)), np.empty((5, size), dtype=int)
        attempt, refused = bind(_factor, source, settings, factor, numbers, indices, outcome), None
        for tolerance, shift in product(_TOLERANCES, _SHIFTS):
            if tolerance != refused:
                settings[:], numbers[1:] = (tolerance, budget), (1 + shift) * matrix.diagonal()
                attempt()
                if outcome == _DONE:
                    break
                refused = tolerance if outcome == _OVER_BUDGET else None
        count = int(factor.start[-1])
        if outcome != _DONE or not np.isfinite(factor.entry[:count]).all():
            raise FloatingPointError("The IWLS precision is not finite.")
        self.factor = Sparse(
            factor.start, factor.column[:count].copy(), factor.entry[:count].copy()
        )
        self.upper = CSR(self.factor[::-1], matrix.shape)
        self.is_exact, self.shift = tolerance == 0, shift

    def solve(self, rows: np.ndarray) -> np.ndarray:
        """(LL')⁻¹ times each row."""
        bind(_solve_rows, self.factor, solved := np.array(rows, dtype=float, order="C"))()
        return solved


def conjugate_gradients(times: Callable, rough_solve: Callable, rows: np.ndarray) -> np.ndarray:
    """Solve for each row, given the matrix's product and a rough inverse, both row by row."""

    def inner(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        return np.einsum("ij,ij->i", x, y)[:, None] + np.finfo(float).tiny

    solution, residual, direction = np.zeros_like(rows), rows, rough_solve(rows)
    first = size = inner(rows, direction)
    for _ in range(_MOST_ITERATIONS):
        length = size / inner(direction, moved := times(direction))
        solution, residual = solution + length * direction, residual - length * moved
        last, size = size, inner(residual, step := rough_solve(residual))
        if not np.any(size > _SOLVED * first + 1e-300):
            break
        direction = step + size / last * direction
    return solution


@loop
def solve_lower(factor: Sparse, x: np.ndarray) -> None:
    """Replace x by L⁻¹x."""
    for j in range(len(x)):
        solved = x[j] = x[j] * (1.0 / factor.entry[factor.start[j]])
        for p in range(factor.start[j] + NEXT, factor.start[j + 1]):
            x[factor.column[p]] -= factor.entry[p] * solved


@loop
def solve_upper(factor: Sparse, x: np.ndarray) -> None:
    """Replace x by L'⁻¹x."""
    for j in range(len(x) - 1, -1, -1):
        total = x[j]
        for p in range(factor.start[j] + NEXT, factor.start[j + 1]):
            total -= factor.entry[p] * x[factor.column[p]]
        x[j] = total * (1.0 / factor.entry[factor.start[j]])


@loop
def _solve_rows(factor: Sparse, rows: np.ndarray) -> None:
    for row in rows:
        solve_lower(factor, row)
        solve_upper(factor, row)


@loop
def _factor(
    matrix: Sparse,
    settings: np.ndarray,
    factor: Sparse,
    numbers: np.ndarray,
    indices: np.ndarray,
    outcome: np.ndarray,
) -> None:
    """Column by column, from the left. Each column waits in the list of its next entry's row."""
    tolerance, budget = settings[0], settings[1]
    work, remaining, diagonal = numbers[0], numbers[1], numbers[2]
    seen_in, found, cursor = indices[0], indices[1], indices[2]
    first_waiting, next_waiting = indices[3], indices[4]
    seen_in[:] = first_waiting[:] = -1
    end = 0
    for j in range(len(work)):
        count = 0
        for p in range(matrix.start[j], matrix.start[j + 1]):
            i = matrix.column[p]
            work[i], seen_in[i], found[count] = matrix.entry[p], j, i
            count += i > j
        while first_waiting[j] >= 0:
            k = first_waiting[j]
            first_waiting[j], own, stop = next_waiting[k], cursor[k], np.int64(factor.start[k + 1])
            for q in range(own + 1, stop):
                i = factor.column[q]
                if seen_in[i] != j:
                    work[i], seen_in[i], found[count] = 0.0, j, i
                    count += 1
                work[i] -= factor.entry[own] * factor.entry[q]
            if own + 1 < stop:
                i = factor.column[own + 1]
                cursor[k], next_waiting[k], first_waiting[i] = own + 1, first_waiting[i], k
        if tolerance > 0 and remaining[j] < -1e4 * LEAST_PIVOT * diagonal[j]:
            outcome[0] = _BROKEN
            return

        pivot = math.sqrt(max(remaining[j], LEAST_PIVOT * diagonal[j], 1e-200))
        kept = _keep_in_order(found[:count], work, remaining, tolerance * pivot)
        budget -= kept * (kept + 1) / 2
        if budget < 0:
            outcome[0] = _OVER_BUDGET
            return
        factor.column[end], factor.entry[end], cursor[j] = j, pivot, end + 1
        for row in found[:kept]:
            end += 1
            factor.column[end], factor.entry[end] = row, work[row] / pivot
            remaining[row] -= factor.entry[end] * factor.entry[end]
        if kept:
            next_waiting[j], first_waiting[found[0]] = first_waiting[found[0]], j
        end += 1
        factor.start[j + 1] = end
    outcome[0] = _DONE


@loop
def _keep_in_order(rows: np.ndarray, work: np.ndarray, remaining: np.ndarray, least: float) -> int:
    """Move the rows with large entries to the front, by an insertion sort, and count them."""
    kept = 0
    for row in rows:
        if not abs(work[row]) < least * math.sqrt(abs(remaining[row])):
            place = kept
            while place > 0 and rows[place - 1] > row:
                rows[place] = rows[place - 1]
                place -= 1
            rows[place] = row
            kept += 1
    return kept
