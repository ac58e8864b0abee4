"""Dense or sparse, decided here alone, and triangular factors that hide which they are."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg
import scipy.sparse as sp
from scipy.linalg import lapack

from pymc_biwls.compat.csr import CSR
from pymc_biwls.sparse_cholesky import Cholesky, Sparse, conjugate_gradients

Matrix = Any
"""A NumPy array or a SciPy CSR array."""

_DENSE_WORK = 1e7  # multiply-adds, up to which SciPy's overhead costs more than zeros do
_TINY_WORK = 3e5  # the same for products, of which SciPy's are quick
DENSE_SHARE = 0.2  # of entries that are not zero, from which indices cost more than zeros do
_FILL_WORK = 40  # multiply-adds in a sparse factor, for each entry of its matrix, before it drops
_RIDGE = 1e-12
_LEAST_PIVOT = 3e-8  # twice the root of rounding error


def is_small(rows: int, columns: int, work: float = _DENSE_WORK) -> bool:
    """Whether a matrix is best multiplied and factored densely, however many zeros it has."""
    return rows * columns * min(rows, columns) <= work


def dense(matrix: Matrix) -> np.ndarray:
    return matrix if isinstance(matrix, np.ndarray) else matrix.toarray()


def finite(array: np.ndarray) -> np.ndarray:
    """A copy, with zero for every entry that is not."""
    return np.where(np.isfinite(array), array, 0.0)


def lower_entries(matrix: Matrix) -> Sparse:
    """Those below the diagonal."""
    entries, rows, columns = _entries(matrix)
    is_lower = columns < rows
    start = rows[is_lower].searchsorted(np.arange(matrix.shape[0] + 1))
    return Sparse(start.astype(np.uint64), columns[is_lower].astype(np.uint32), entries[is_lower])


def compact(matrix: Matrix) -> Matrix:
    """A sparse matrix is made dense if its zeros then cost less than sparse arithmetic does."""
    if isinstance(matrix, np.ndarray) or is_small(matrix.shape[0], matrix.shape[1], _TINY_WORK):
        return dense(matrix)
    return CSR(matrix)


def diagonal(entries: np.ndarray) -> Matrix:
    if is_small(size := len(entries), size, _TINY_WORK):
        return np.diag(entries)
    return CSR((entries, np.arange(size), np.arange(size + 1)), (size, size))


def rows_scaled(matrix: Matrix, scales: np.ndarray) -> Matrix:
    if isinstance(matrix, np.ndarray):
        return matrix * scales[:, None]
    entries = matrix.data * scales.repeat(np.diff(matrix.indptr))
    return CSR((entries, matrix.indices.copy(), matrix.indptr), matrix.shape)


def within_groups(matrix: Matrix, groups: np.ndarray) -> Matrix:
    """With zeros between rows and columns of different groups."""
    if isinstance(matrix, np.ndarray):
        return matrix * (groups[:, None] == groups)
    entries, rows, columns = _entries(matrix)
    is_kept = groups[rows] == groups[columns]
    return from_entries(entries[is_kept], rows[is_kept], columns[is_kept], matrix.shape)


def _reversed(matrix: CSR) -> CSR:
    """With the rows, and the columns, from last to first."""
    places = matrix.shape[1] - 1 - matrix.indices[::-1], matrix.nnz - matrix.indptr[::-1]
    return CSR((matrix.data[::-1].copy(), *places), matrix.shape)


def block_diagonal(blocks: list[Matrix]) -> Matrix:
    """SciPy's functions for this are slow, and one takes seconds to import."""
    if len(blocks) == 1:
        return blocks[0]
    corners = np.cumsum([(0, 0), *(block.shape for block in blocks)], axis=0)
    if any(map(sp.issparse, blocks)):
        return _assembled(blocks, corners[:-1], corners[-1])
    whole = np.zeros(corners[-1])
    for block, (top, left) in zip(blocks, corners, strict=False):
        whole[top:, left:][: len(block), : block.shape[1]] = block
    return whole


def symmetric(blocks: dict[tuple[int, int], Matrix], edges: list[int]) -> Matrix:
    """From those of its blocks that are neither zero nor another's mirror image."""
    blocks = {(m, k): block.T for (k, m), block in blocks.items()} | blocks
    if not any(map(sp.issparse, blocks.values())):
        whole = np.zeros((edges[-1], edges[-1]))
        for (k, m), block in blocks.items():
            whole[edges[k] : edges[k + 1], edges[m] : edges[m + 1]] = block
        return whole
    corners = [(edges[k], edges[m]) for k, m in blocks]
    return _assembled([*blocks.values()], corners, (edges[-1], edges[-1]))


def _assembled(blocks: list[Matrix], corners: Any, shape: Any) -> CSR:
    parts = []
    for block, (top, left) in zip(blocks, corners, strict=True):
        entries, rows, columns = _entries(block)
        parts.append((entries, rows + top, columns + left))
    entries, rows, columns = map(np.concatenate, zip(*parts, strict=True))
    return from_entries(entries, rows, columns, shape)


def from_entries(entries: np.ndarray, rows: np.ndarray, columns: np.ndarray, shape: Any) -> CSR:
    """No two of which share a place."""
    order = rows.argsort(kind="stable")
    start = rows[order].searchsorted(np.arange(shape[0] + 1))
    return CSR((entries[order], columns[order], start), tuple(map(int, shape)))


def _entries(matrix: Matrix) -> tuple[np.ndarray, ...]:
    """Those that are not zero, their rows, which are in order, and their columns."""
    if isinstance(matrix, np.ndarray):
        return matrix[places := np.nonzero(matrix)], *places
    return matrix.data, np.arange(matrix.shape[0]).repeat(np.diff(matrix.indptr)), matrix.indices


class Squared:
    """R'R, for an R with few rows, as the Gram matrix of a wide design is."""

    def __init__(self, root: np.ndarray) -> None:
        self.root = root

    def __matmul__(self, other: Matrix) -> np.ndarray:
        return self.root.T @ self.between(other).root

    def __truediv__(self, number: float) -> Squared:
        return Squared(self.root / np.sqrt(number))

    def between(self, other: Matrix) -> Squared:
        """With `other` on its right, and the transpose on its left."""
        return Squared((other.T @ self.root.T).T)

    def diagonal(self) -> np.ndarray:
        return np.einsum("ij,ij->j", self.root, self.root)


class Factor:
    """A dense lower triangular L. Its operations take a vector, or the columns of a matrix."""

    def __init__(self, matrix: np.ndarray) -> None:
        self.matrix = matrix

    def colour(self, noise: np.ndarray) -> np.ndarray:
        """L times `noise`, which gives standard noise the covariance LL'."""
        return self.matrix @ noise

    def solve(self, right: np.ndarray, transposed: bool = False) -> np.ndarray:
        """L⁻¹, or its transpose, times `right`."""
        if not right.size:
            return right
        return lapack.dtrtrs(self.matrix.T, right, lower=False, trans=int(not transposed))[0]

    @cached_property
    def log_determinant(self) -> float:
        return float(np.log(self.matrix.diagonal()).sum())


class Factored(NamedTuple):
    """A precision Q, with the lower triangular L for which L'L is Q or, to stay sparse, near it."""

    lower: Matrix
    solve: Callable[[np.ndarray], np.ndarray]
    """Q⁻¹ times the columns of a matrix."""


def factored(precision: Matrix) -> Factored:
    """By a Cholesky factor taken from the last row up."""
    size, precision = precision.shape[0], compact(precision)
    precision = precision + diagonal(_RIDGE * (own := precision.diagonal()))
    count = precision.nnz if sp.issparse(precision) else np.count_nonzero(precision)
    if count <= size:
        return Factored(diagonal(np.sqrt(own)), lambda x: x / own[:, None])
    if is_small(size, size) or count > DENSE_SHARE * size**2:
        upper = scipy.linalg.cholesky(dense(precision)[::-1, ::-1], check_finite=False)
        return Factored(upper[::-1, ::-1], lambda x: lapack.dpotrs(upper, x[::-1])[0][::-1])
    precision = _reversed(CSR(precision))
    cholesky = Cholesky(precision, _DENSE_WORK + _FILL_WORK * precision.nnz)

    def solve(right: np.ndarray) -> np.ndarray:
        if cholesky.is_exact:
            return cholesky.solve(right[::-1].T).T[::-1]
        rows = conjugate_gradients(lambda x: (precision @ x.T).T, cholesky.solve, right[::-1].T)
        return rows.T[::-1]

    return Factored(_reversed(cholesky.upper), solve)


def root_of_inverse(precision: np.ndarray) -> Factor:
    """The L with LL' = precision⁻¹, adding a ridge if that is near singular."""
    if not len(precision):
        return Factor(precision)
    scale = np.where(precision.diagonal() > 1e-200, precision.diagonal(), 1.0) ** -0.5
    unit = (precision * scale * scale[:, None])[::-1, ::-1]
    for ridge in (0.0, *np.logspace(-14, 2, 9)):
        np.fill_diagonal(unit, 1.0 + ridge)
        factor, failed = lapack.dpotrf(unit, lower=True)
        if not failed and factor.diagonal().min() > _LEAST_PIVOT:
            inverse = lapack.dtrtri(factor, lower=True, overwrite_c=True)[0]
            return Factor(np.multiply(inverse.T[::-1, ::-1], scale[:, None], order="C"))
    raise FloatingPointError("The IWLS precision is not finite.")
