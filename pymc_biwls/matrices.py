"""Dense or sparse, decided here alone, and triangular factors that hide which they are."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any

import numpy as np
import scipy.linalg
import scipy.sparse as sp
from scipy.linalg import lapack
from scipy.sparse.linalg import spsolve_triangular

from pymc_biwls.sparse_cholesky import Cholesky, Sparse, conjugate_gradients, for_routines

Matrix = Any
"""A NumPy array or a SciPy CSR array."""

_DENSE_WORK = 1e7  # multiply-adds, up to which SciPy's overhead costs more than zeros do
DENSE_SHARE = 0.2  # of entries that are not zero, from which indices cost more than zeros do
_FILL_WORK = 40  # multiply-adds in a sparse factor, for each entry of its matrix, before it drops
_RIDGE = 1e-12
_LEAST_PIVOT = 3e-8  # twice the root of rounding error


def is_small(rows: int, columns: int) -> bool:
    """Whether a matrix is best multiplied and factored densely, however many zeros it has."""
    return rows * columns * min(rows, columns) <= _DENSE_WORK


def dense(matrix: Matrix) -> np.ndarray:
    return matrix if isinstance(matrix, np.ndarray) else matrix.toarray()


def finite(array: np.ndarray) -> np.ndarray:
    """A copy, with zero for every entry that is not."""
    return np.where(np.isfinite(array), array, 0.0)


def lower_entries(matrix: Matrix) -> Sparse:
    """Those below the diagonal. On a small matrix SciPy's way costs more than factoring it."""
    if sp.issparse(matrix):
        return for_routines(sp.tril(matrix, k=-1, format="csr"))
    rows, columns = np.nonzero((matrix != 0) & np.tri(len(matrix), k=-1, dtype=bool))
    start = rows.searchsorted(np.arange(len(matrix) + 1))
    return Sparse(start.astype(np.uint64), columns.astype(np.uint32), matrix[rows, columns])


def compact(matrix: Matrix) -> Matrix:
    return dense(matrix) if is_small(*matrix.shape) else sp.csr_array(matrix)


def diagonal(entries: np.ndarray) -> Matrix:
    is_dense = is_small(len(entries), len(entries))
    return np.diag(entries) if is_dense else sp.diags_array(entries, format="csr")


def block_diagonal(blocks: list[Matrix]) -> Matrix:
    """Dense if the blocks are. SciPy's function for that takes seconds to import."""
    if len(blocks) == 1:
        return blocks[0]
    if any(map(sp.issparse, blocks)):
        return sp.block_diag(list(map(sp.coo_array, blocks)), "csr")
    corners = np.cumsum([(0, 0), *(block.shape for block in blocks)], axis=0)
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
    parts = [np.add(_entries(x), [[0], [edges[k]], [edges[m]]]) for (k, m), x in blocks.items()]
    entries, *places = np.hstack(parts)
    return sp.csr_array((entries, np.array(places, dtype=int)), shape=(edges[-1], edges[-1]))


def _entries(matrix: Matrix) -> list[np.ndarray]:
    """Those that are not zero, their rows and their columns."""
    if sp.issparse(matrix):
        return [(matrix := matrix.tocoo()).data, *matrix.coords]
    return [matrix[places := np.nonzero(matrix)], *places]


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


class Factor(ABC):
    """A lower triangular L. Its operations take a vector, or the columns of a matrix."""

    def __init__(self, matrix: Matrix) -> None:
        self.matrix = matrix

    def colour(self, noise: np.ndarray) -> np.ndarray:
        """L times `noise`, which gives standard noise the covariance LL'."""
        return self.matrix @ noise

    @abstractmethod
    def solve(self, right: np.ndarray, transposed: bool = False) -> np.ndarray:
        """L⁻¹, or its transpose, times `right`."""

    @cached_property
    def log_determinant(self) -> float:
        return float(np.log(self.matrix.diagonal()).sum())


class DenseFactor(Factor):
    def solve(self, right: np.ndarray, transposed: bool = False) -> np.ndarray:
        if not right.size:
            return right
        return lapack.dtrtrs(self.matrix.T, right, lower=False, trans=int(not transposed))[0]


class SparseFactor(Factor):
    def solve(self, right: np.ndarray, transposed: bool = False) -> np.ndarray:
        if self.matrix.nnz == len(right):
            return (right.T / self.matrix.diagonal()).T
        matrix = self.matrix.T if transposed else self.matrix
        return spsolve_triangular(matrix, right, lower=not transposed)


class IncompleteFactor(SparseFactor):
    """L'L is only near the precision Q, but the two solves in turn still apply Q⁻¹."""

    def __init__(self, cholesky: Cholesky, reversed_precision: Matrix) -> None:
        super().__init__(cholesky.upper[::-1, ::-1])
        self._rough_solve, self._precision = cholesky.solve, reversed_precision

    def solve(self, right: np.ndarray, transposed: bool = False) -> np.ndarray:
        if not transposed:
            return super().solve(right)
        rows = np.atleast_2d(right[::-1].T)
        solved = conjugate_gradients(lambda x: x @ self._precision, self._rough_solve, rows)
        return self.colour(solved.T[::-1].reshape(right.shape))


def factor_of(precision: Matrix) -> Factor:
    """The L with L'L = precision: a Cholesky factor taken from the last row up."""
    size, precision = precision.shape[0], compact(precision)
    precision = precision + diagonal(_RIDGE * precision.diagonal())
    if is_small(size, size) or precision.nnz > DENSE_SHARE * size**2:
        upper = scipy.linalg.cholesky(dense(precision)[::-1, ::-1], check_finite=False)
        return DenseFactor(upper[::-1, ::-1])
    if precision.nnz <= size:
        return SparseFactor(precision.sqrt())
    cholesky = Cholesky(
        precision := precision[::-1, ::-1], _DENSE_WORK + _FILL_WORK * precision.nnz
    )
    if cholesky.is_exact:
        return SparseFactor(cholesky.upper[::-1, ::-1])
    return IncompleteFactor(cholesky, precision)


def root_of_inverse(precision: np.ndarray) -> Factor:
    """The L with LL' = precision⁻¹, adding a ridge if that is near singular."""
    if not len(precision):
        return DenseFactor(precision)
    scale = np.where(precision.diagonal() > 1e-200, precision.diagonal(), 1.0) ** -0.5
    unit = (precision * scale * scale[:, None])[::-1, ::-1]
    for ridge in (0.0, *np.logspace(-14, 2, 9)):
        np.fill_diagonal(unit, 1.0 + ridge)
        factor, failed = lapack.dpotrf(unit, lower=True)
        if not failed and factor.diagonal().min() > _LEAST_PIVOT:
            inverse = lapack.dtrtri(factor, lower=True, overwrite_c=True)[0]
            return DenseFactor(np.multiply(inverse.T[::-1, ::-1], scale[:, None], order="C"))
    raise FloatingPointError("The IWLS precision is not finite.")
