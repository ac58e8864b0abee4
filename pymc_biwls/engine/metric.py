"""The held quantities that whiten the posterior, and the two ways of fitting its head."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp
from scipy.linalg import lapack

from pymc_biwls.structure import Structure


class Conditionals(NamedTuple):
    """The working Gaussian's conditional of each effect, as `transport` uses it."""

    head_centre: np.ndarray
    held: np.ndarray
    head_coupling: np.ndarray
    """(effects, head): how the head's deviation from its centre lessens each pull."""
    coupling: sp.csr_array
    """The same for earlier effects: strictly lower triangular."""

    @classmethod
    def neutral(cls, structure: Structure) -> "Conditionals":
        """Those that leave the effects as they are."""
        head, effects = len(structure.head), len(structure.effects.coordinate)
        held = np.tile([0.0, 0.0, 0.0, 1.0, 0.0], (effects, 1))
        return cls(np.zeros(head), held, np.zeros((effects, 0)), sp.csr_array((effects, effects)))


@dataclass(frozen=True)
class Metric:
    """The head is `offset + root @ u`, with `root` lower triangular."""

    offset: np.ndarray
    root: np.ndarray
    conditionals: Conditionals | None

    @cached_property
    def log_determinant(self) -> float:
        return float(np.log(np.diagonal(self.root)).sum())

    def whiten(self, head: np.ndarray) -> np.ndarray:
        """u for head coordinates, which lie along the last axis."""
        return _solve_lower(self.root, (head - self.offset).T).T

    def distance_to(self, other: "Metric") -> float:
        """The largest log ratio of the two variances: in any direction or, if many, coordinate."""
        ratio = _solve_lower(self.root, other.root)
        is_small = len(ratio) <= 300
        sds = np.linalg.svd(ratio, compute_uv=False) if is_small else np.diagonal(ratio)
        return float(2 * np.abs(np.log(sds)).max(initial=0))

    def whiten_gradient(self, gradient: np.ndarray) -> np.ndarray:
        return gradient @ self.root

    def colour_gradient(self, gradient: np.ndarray) -> np.ndarray:
        return _solve_lower(self.root, gradient.T, transposed=True).T

    def corrected(self, head: np.ndarray, gradients: np.ndarray) -> "Metric":
        """This metric refitted to draws of the head and their gradients.

        The covariance is the geometric mean of the draws' and of the inverse of the gradients'.
        The two agree for a Gaussian, however few the draws, so the fit adds no noise where the
        metric was right.
        """
        if not head.size:
            return self
        u, slopes = self.whiten(head), self.whiten_gradient(gradients)
        centre, mean_slope = u.mean(0), slopes.mean(0)
        u, slopes = u - centre, slopes - mean_slope
        basis = None
        if 2 * len(u) < u.shape[1]:  # only directions that the draws visit can change
            basis = np.linalg.qr(np.vstack([u, slopes]).T)[0]
            u, slopes = u @ basis, slopes @ basis
        prior = _PRIOR_DRAWS * np.eye(u.shape[1])
        factor = np.linalg.cholesky(slopes.T @ slopes + prior)
        inverse = lapack.dtrtri(factor, lower=True)[0]
        covariance = inverse.T @ _power(factor.T @ (u.T @ u + prior) @ factor, 0.5) @ inverse
        if basis is not None:
            covariance = np.eye(len(basis)) + basis @ (covariance - np.eye(len(factor))) @ basis.T
        # The mean gradient is zero but for Monte Carlo error, which it shares with the mean.
        offset = self.offset + self.root @ (centre + covariance @ mean_slope)
        return replace(self, offset=offset, root=self.root @ np.linalg.cholesky(covariance))

    def matched(self, head: np.ndarray) -> "Metric":
        """This metric refitted to draws alone, for a boundary that gradients do not see."""
        u = self.whiten(head)
        u -= u.mean(0)
        covariance = (u.T @ u + _PRIOR_DRAWS * np.eye(u.shape[1])) / (len(u) + _PRIOR_DRAWS)
        return replace(self, offset=head.mean(0), root=self.root @ np.linalg.cholesky(covariance))


_PRIOR_DRAWS = 3.0  # how many draws the uncorrected metric is worth


def _power(matrix: np.ndarray, exponent: float) -> np.ndarray:
    values, vectors = np.linalg.eigh(matrix)
    return (vectors * np.maximum(values, 1e-15 * values[-1]) ** exponent) @ vectors.T


def _solve_lower(matrix: np.ndarray, right: np.ndarray, transposed: bool = False) -> np.ndarray:
    if not right.size:
        return right
    return lapack.dtrtrs(matrix.T, right, lower=False, trans=int(not transposed))[0]


def root_of_inverse(precision: np.ndarray) -> np.ndarray:
    """The lower triangular R with RR' = precision⁻¹, adding a ridge if that is near singular."""
    diagonal = np.diagonal(precision)
    if not len(diagonal):
        return precision
    scale = np.where(diagonal > 1e-200, diagonal, 1.0) ** -0.5
    unit = (precision * scale * scale[:, None])[::-1, ::-1]
    for ridge in (0.0, *np.logspace(-14, 2, 9)):
        np.fill_diagonal(unit, 1.0 + ridge)
        factor, failed = lapack.dpotrf(unit, lower=True)
        if not failed and np.diagonal(factor).min() > 3e-8:
            inverse = lapack.dtrtri(factor, lower=True, overwrite_c=True)[0]
            return np.multiply(inverse.T[::-1, ::-1], scale[:, None], order="C")
    raise FloatingPointError("The IWLS precision is not finite.")
