"""An MvNormal whose covariance or precision is Σ cₖ(θ) Kₖ, without a dense factor for each θ."""

from collections.abc import Sequence
from functools import reduce
from itertools import product
from typing import NamedTuple

import numpy as np
import pytensor.tensor as pt
import scipy.linalg
import scipy.sparse as sp
from pytensor.graph.basic import Apply, Variable

from pymc_biwls.compat import ops
from pymc_biwls.evaluation import constant, copied, evaluate, flattened, operation
from pymc_biwls.matrices import DENSE_SHARE, Matrix
from pymc_biwls.recognize.inspection import Inspector

Combination = list[tuple[Variable, np.ndarray]]

_MOST_TERMS = 16
SMALL_ORDER = 64  # up to which even a full precision is cheap to factor for each θ
ROUNDING = 1e-11  # relative: what an inverse, or a difference of matrices, leaves of a zero


class Pencil(NamedTuple):
    """`matrices` are linearly independent, and `start` is their sum at the initial point."""

    scalars: list[Variable]
    matrices: list[np.ndarray]
    start: np.ndarray
    is_precision: bool

    def as_sparse_precision(self) -> Pencil | None:
        """A pedigree's covariance, for one, has a sparse inverse."""
        pencil = self
        if not self.is_precision:
            if len(self.matrices) > 1:
                return None
            inverse = scipy.linalg.inv(self.matrices[0], assume_a="pos")
            sds = np.sqrt(inverse.diagonal())
            inverse[abs(inverse) < ROUNDING * sds * sds[:, None]] = 0
            pencil = Pencil([1 / self.scalars[0]], [inverse], inverse, True)
        filled = np.mean(sum(map(abs, pencil.matrices)) != 0)
        return pencil if len(self.start) <= SMALL_ORDER or filled < DENSE_SHARE else None

    def log_density(self, deviation: Variable) -> Variable:
        """Under a precision, up to a constant."""
        pairs = list(zip(self.scalars, self.matrices, strict=True))
        squares = sum(c * (deviation * sparse_times(K, deviation)).sum() for c, K in pairs)
        if len(pairs) == 1:
            log_determinant = len(self.start) * pt.log(self.scalars[0])
        elif len(pairs) == 2:
            log_determinant = pt.log(self._diagonalised()[1]).sum()
        else:
            factor = pt.linalg.cholesky(sum(c * K for c, K in pairs))
            log_determinant = 2 * pt.log(pt.diagonal(factor)).sum()
        return 0.5 * (deviation.size // len(self.start) * log_determinant - squares)

    def rotation(self) -> tuple[np.ndarray, Variable] | None:
        """A fixed matrix, and the scales under which its columns are a root of the covariance."""
        if len(self.matrices) > 2:
            return None
        if len(self.matrices) == 2:
            vectors, spectrum = self._diagonalised()
            return (
                (vectors, spectrum**-0.5)
                if self.is_precision
                else (self.start @ vectors, spectrum**0.5)
            )
        power = -0.5 if self.is_precision else 0.5
        values, vectors = scipy.linalg.eigh(self.matrices[0])
        return vectors * values**power, self.scalars[0] ** power

    def _diagonalised(self) -> tuple[np.ndarray, Variable]:
        """The V that makes V'`start`V = I and V'KV diagonal for any K; that diagonal."""
        other = min(self.matrices, key=lambda K: abs(np.vdot(K, self.start)) / np.linalg.norm(K))
        vectors = scipy.linalg.eigh(other, self.start)[1]
        diagonals = ((vectors * (K @ vectors)).sum(axis=0) for K in self.matrices)
        return vectors, sum(c * d for c, d in zip(self.scalars, diagonals, strict=True))


def read_pencil(covariance: Variable, inspector: Inspector) -> Pencil | None:
    """If the matrix or its inverse is one, and is positive definite at the initial point."""
    while covariance.ndim > 2 and operation(covariance) is ops.DimShuffle:
        covariance = covariance.owner.inputs[0]
    is_precision = operation(covariance) is ops.MatrixInverse
    matrix = covariance.owner.inputs[0] if is_precision else covariance
    if matrix.ndim != 2 or not (terms := _combination(matrix, inspector)):
        return None
    scalars: list[Variable] = []
    matrices: list[np.ndarray] = []
    for scalar, term in terms:
        term = np.broadcast_to(term, inspector.shape(matrix)).astype(float)
        gram = np.array([[np.vdot(x, y) for x in [*matrices, term]] for y in [*matrices, term]])
        shares = np.linalg.solve(gram[:-1, :-1], gram[:-1, -1])
        if (
            np.linalg.norm(term - sum(map(np.multiply, shares, matrices, strict=True)))
            > ROUNDING * gram[-1, -1] ** 0.5
        ):
            scalars, matrices = [*scalars, scalar], [*matrices, term]
        else:
            scalars = [
                x + y * scalar if abs(y) > 0 else x for x, y in zip(scalars, shares, strict=True)
            ]
    start = sum(
        map(np.multiply, weights := evaluate(scalars, inspector.point), matrices, strict=True)
    )
    is_sound = all(np.allclose(x, x.T) for x in matrices) and (len(weights) > 1 or weights[0] > 0)
    if not is_sound or scipy.linalg.lapack.dpotrf(start)[1]:
        return None
    return Pencil(scalars, matrices, np.asarray(start), is_precision)


def _combination(matrix: Variable, inspector: Inspector) -> Combination | None:
    if not inspector.roots(matrix):
        return [(pt.constant(1.0, dtype="float64"), constant(matrix))]
    if inspector.size(matrix) == 1:
        return [(matrix[(0,) * matrix.ndim].astype("float64"), np.ones((1,) * matrix.ndim))]
    kind, inputs = operation(matrix), matrix.owner.inputs if matrix.owner else []
    if kind is ops.TrueDiv and (inspector.size(inputs[1]) == 1 or not inspector.roots(inputs[1])):
        kind, inputs = ops.Mul, [inputs[0], 1 / inputs[1]]
    if kind not in (ops.Add, ops.Sub, ops.Neg, ops.Mul, ops.Dot, ops.DimShuffle):
        return None
    parts = [part for x in inputs if (part := _combination(x, inspector))]
    if len(parts) < len(inputs) or np.prod(list(map(len, parts))) > _MOST_TERMS:
        return None
    if kind is ops.DimShuffle:
        return [(c, constant(matrix.owner.op(K))) for c, K in parts[0]]
    if kind in (ops.Mul, ops.Dot):
        times = np.multiply if kind is ops.Mul else np.matmul
        choices = (zip(*chosen, strict=True) for chosen in product(*parts))
        return [
            (pt.mul(*scalars), reduce(times, (1.0 * K for K in arrays)))
            for scalars, arrays in choices
        ]
    if kind is not ops.Add:
        parts[-1] = [(-c, K) for c, K in parts[-1]]
    return [term for part in parts for term in part]


def sparse_times(matrix: Matrix, x: Variable) -> Variable:
    """The matrix times each row of x, by indexing, which compiled code takes as plain arrays."""
    entries = sp.coo_array(matrix)
    result = pt.zeros((*tuple(x.shape)[:-1], entries.shape[0]), dtype="float64")
    return result[..., entries.row].inc(entries.data * x[..., entries.col])


def with_sparse_products(term: Variable, inspector: Inspector) -> Variable:
    """The same graph, but that a fixed matrix of mostly zeros, as of neighbours, skips them."""

    def rebuild(node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
        if not inspector.roots(node.outputs[0]):
            return node.outputs
        if operation(node.outputs[0]) is ops.Dot and max(x.ndim for x in inputs) == 2:
            left, right = (bool(inspector.roots(x)) for x in node.inputs)
            if left != right and np.mean((fixed := constant(inputs[left])) != 0) < DENSE_SHARE:
                found = (
                    sparse_times(fixed.T, inputs[0]) if left else sparse_times(fixed, inputs[1].T).T
                )
                return [pt.specify_shape(found.astype(node.out.dtype), inspector.shape(node.out))]
        return copied(node, inputs)

    return inspector.tidy(flattened([term], {}, rebuild), {})[0]
