"""The held quantities that whiten the posterior, and the ways of refitting them to draws."""

from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from pymc_biwls.geometry.dense_transport import DenseMap
from pymc_biwls.geometry.field_transport import FieldMap
from pymc_biwls.geometry.transport import Conditionals
from pymc_biwls.geometry.warp import Warp
from pymc_biwls.geometry.wide_transport import WideMap
from pymc_biwls.matrices import Factor

EffectMap = Conditionals | FieldMap | DenseMap | WideMap

_PRIOR_DRAWS = 3.0  # how many draws the uncorrected metric is worth


class Diagonal(NamedTuple):
    """The local scales are `offset + sds * u`."""

    offset: np.ndarray = np.zeros(0)
    sds: np.ndarray = np.zeros(0)

    def corrected(self, draws: np.ndarray, gradients: np.ndarray) -> Diagonal:
        """As `Metric.corrected`, one by one. The gradients are in u."""
        if not draws.size:
            return self
        share = _PRIOR_DRAWS / len(draws)
        ratio = (draws.var(axis=0) / self.sds**2 + share) / (gradients.var(axis=0) + share)
        sds = self.sds * ratio**0.25
        return Diagonal(draws.mean(axis=0) + sds**2 * gradients.mean(axis=0) / self.sds, sds)


class Metric(NamedTuple):
    """The head is `offset + root @ u` before the `warp`, which the methods here leave aside."""

    offset: np.ndarray
    root: Factor
    conditionals: EffectMap | None
    local: Diagonal = Diagonal()
    warp: Warp = Warp()

    @property
    def sds(self) -> np.ndarray:
        return np.linalg.norm(self.root.matrix, axis=1)

    def whiten(self, head: np.ndarray) -> np.ndarray:
        """u for head coordinates, which lie along the last axis."""
        return self.root.solve((head - self.offset).T).T

    def in_place_of(self, old: Metric) -> Metric:
        """With what was measured once, at the mode."""
        held = self.conditionals
        if isinstance(held, Conditionals) and isinstance(old.conditionals, Conditionals):
            held = held._replace(following=old.conditionals.following)
        return self._replace(conditionals=held, warp=old.warp)

    def moved(self, centre: np.ndarray, covariance: np.ndarray | None = None) -> Metric:
        """The metric under which u of this centre and covariance would be standard."""
        metric = self._replace(offset=self.offset + self.root.colour(centre))
        if covariance is None:
            return metric
        return metric._replace(root=Factor(self.root.colour(np.linalg.cholesky(covariance))))

    def corrected(self, head: np.ndarray, gradients: np.ndarray) -> Metric:
        """This metric refitted to draws of the head and their gradients.

        The covariance is the geometric mean of the draws' and of the inverse of the gradients'.
        The two agree for a Gaussian, however few the draws, so the fit adds no noise where the
        metric was right.
        """
        if not head.size:
            return self
        u, slopes = self.whiten(head), gradients @ self.root.matrix
        centre, mean_slope = u.mean(0), slopes.mean(0)
        u, slopes = u - centre, slopes - mean_slope
        basis = None
        if 2 * len(u) < u.shape[1]:  # only directions that the draws visit can change
            basis = np.linalg.qr(np.vstack([u, slopes]).T)[0]
            u, slopes = u @ basis, slopes @ basis
        prior = _PRIOR_DRAWS * np.eye(u.shape[1])
        factor = np.linalg.cholesky(slopes.T @ slopes + prior)
        inverse = lapack.dtrtri(factor, lower=True)[0]
        covariance = inverse.T @ _square_root(factor.T @ (u.T @ u + prior) @ factor) @ inverse
        if basis is not None:
            covariance = np.eye(len(basis)) + basis @ (covariance - np.eye(len(factor))) @ basis.T
        # The mean gradient is zero but for Monte Carlo error, which it shares with the mean.
        return self.moved(centre + covariance @ mean_slope, covariance)

    def widened(self, head: np.ndarray) -> Metric:
        """This metric, stretched wherever the draws spread further than chance would take them.

        Beside a steep side the gradients' covariance is that of the side, not of the open space.
        """
        u = self.whiten(head - head.mean(0) + self.offset) / np.sqrt(len(head))
        _, sds, directions = np.linalg.svd(u, full_matrices=False)
        chance = (1 + np.sqrt(u.shape[1] / len(u))) ** 2  # Marchenko and Pastur's largest variance
        excess = (directions.T * np.maximum(sds**2 - chance, 0)) @ directions
        return self.moved(np.zeros(len(excess)), np.eye(len(excess)) + excess)

    def matched(self, head: np.ndarray) -> Metric:
        """This metric refitted to draws alone, for a boundary that gradients do not see."""
        u = self.whiten(head)
        scatter = (u - u.mean(0)).T @ (u - u.mean(0)) + _PRIOR_DRAWS * np.eye(u.shape[1])
        return self.moved(u.mean(0), scatter / (len(u) + _PRIOR_DRAWS))


def _square_root(matrix: np.ndarray) -> np.ndarray:
    values, vectors = np.linalg.eigh(matrix)
    return (vectors * np.sqrt(np.maximum(values, 1e-15 * values[-1]))) @ vectors.T
