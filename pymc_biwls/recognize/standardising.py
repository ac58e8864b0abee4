"""Changes of variables that free a variable's elements from their prior's funnels."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.traversal import ancestors

from pymc_biwls.compat import ops
from pymc_biwls.evaluation import constant, evaluate, operation


class Standardisation(NamedTuple):
    to_value: Callable[[Variable], Variable]
    from_value: Callable[[Variable], Variable]
    log_scales: Variable
    """Broadcast over the variable's elements, these sum to the log Jacobian of `to_value`."""


def shifted(mean: Variable, scale: Variable) -> Standardisation:
    return Standardisation(
        lambda z: mean + scale * z, lambda value: (value - mean) / scale, pt.log(scale)
    )


def concentrated(kind: str, first: Variable, second: Variable) -> Standardisation:
    """By about the mean and sd of the transformed value, which is near Normal for large shapes."""

    def variance(shape: Variable) -> Variable:
        return 1 / shape + 0.5 / shape**2  # of the log of a Gamma variable

    if kind == "beta":
        return shifted(pt.log(first / second), pt.sqrt(variance(first) + variance(second)))
    centre = first * second if kind == "gamma" else second / first
    return shifted(pt.log(centre), pt.sqrt(variance(first)))


def correlated(mean: Variable, covariance: Variable) -> Standardisation:
    while covariance.ndim > 2 and covariance.type.shape[0] == 1:
        node = covariance.owner
        only_expands = operation(covariance) is ops.DimShuffle and node.op.is_left_expand_dims
        covariance = node.inputs[0] if only_expands else covariance[0]
    factor = _cholesky(covariance)

    def times(matrix: Variable, x: Variable) -> Variable:
        return x @ matrix.T if matrix.ndim == 2 else (matrix * x[..., None, :]).sum(-1)

    return Standardisation(
        lambda z: mean + times(factor, z),
        lambda value: times(pt.linalg.inv(factor), value - mean),
        pt.log(abs(pt.diagonal(factor, axis1=-2, axis2=-1))),
    )


def rotated(mean: Variable, root: np.ndarray, scales: Variable) -> Standardisation:
    inverse = np.linalg.inv(root)
    return Standardisation(
        lambda z: mean + pt.dot(scales * z, root.T),
        lambda value: pt.dot(value - mean, inverse.T) / scales,
        pt.log(scales) + np.linalg.slogdet(root)[1] / len(root),
    )


def _cholesky(covariance: Variable) -> Variable:
    """A lower triangular root: the user's own if they gave `chol=`, which cannot fail."""
    if operation(covariance) is ops.Dot and covariance.ndim == 2:
        left, right = covariance.owner.inputs
        is_transpose = operation(right) is ops.DimShuffle and right.owner.op.is_matrix_transpose
        if is_transpose and right.owner.inputs[0] is left and _is_packed_factor(left):
            return left
    return pt.linalg.cholesky(covariance)


def _is_packed_factor(matrix: Variable) -> bool:
    """Whether `matrix` is zeros with entries set on and below the diagonal, as LKJ priors give."""
    if operation(matrix) is not ops.AdvancedIncSubtensor:
        return False
    background, _, *indices = matrix.owner.inputs
    if any(
        x.owner is None and not isinstance(x, Constant) for x in ancestors([background, *indices])
    ):
        return False
    rows, columns = evaluate(indices) if len(indices) == 2 else (0, 1)
    return bool(np.all(rows >= columns)) and not constant(background).any()


def random_walk(length: int, *parameters: Variable) -> Standardisation:
    first_mean, first_scale, mean, scale = (parameter.ravel() for parameter in parameters)
    first, later = shifted(first_mean, first_scale), shifted(mean, scale)
    return Standardisation(
        lambda z: pt.concatenate([first.to_value(z[:1]), later.to_value(z[1:])]).cumsum(),
        lambda x: pt.concatenate([first.from_value(x[:1]), later.from_value(x[1:] - x[:-1])]),
        pt.concatenate([first.log_scales, pt.broadcast_to(later.log_scales, (length - 1,))]),
    )


def sds_and_correlations(packed: Variable) -> Standardisation:
    """For a packed Cholesky factor with the logs of its diagonal, whose rows shrink with their sds.

    The diagonal's places get the log sds. The others get asinh(Lᵢⱼ / Lᵢᵢ), which for two variables
    is Fisher's z of their correlation.
    """
    row, column = np.tril_indices(math.isqrt(2 * packed.type.shape[0]))
    is_diagonal, in_row = row == column, np.eye(row[-1] + 1)[:, row]
    diagonal = np.flatnonzero(is_diagonal)[row]

    def log_lengths(ratios: Variable) -> Variable:
        return 0.5 * pt.log1p(pt.dot(in_row * ~is_diagonal, ratios**2))[row]

    def to_value(z: Variable) -> Variable:
        ratios = pt.sinh(z * ~is_diagonal)
        log_diagonal = z[diagonal] - log_lengths(ratios)
        return is_diagonal * log_diagonal + ratios * pt.exp(log_diagonal)

    def from_value(value: Variable) -> Variable:
        ratios = value * ~is_diagonal * pt.exp(-value[diagonal])
        return is_diagonal * (value + log_lengths(ratios)) + pt.arcsinh(ratios)

    log_scales = ~is_diagonal * 0.5 * pt.log(packed**2 + pt.exp(2 * packed[diagonal]))
    return Standardisation(to_value, from_value, log_scales)
