"""Fit a metric to a working model: eliminate the effects, then factor what is left of the head."""

from typing import Any

import numpy as np
import scipy.linalg
import scipy.sparse as sp
from scipy.linalg import lapack
from scipy.sparse.linalg import splu, spsolve_triangular

from pymc_biwls.engine.curvature import Curvature, WorkingModel, dense
from pymc_biwls.engine.metric import Conditionals, Metric, root_of_inverse
from pymc_biwls.structure import Structure

_DENSE_EFFECTS = 150  # up to this many effects, dense matrices are the faster
_RIDGE = 1e-12
_WEAKEST = 1e-4  # a scale is held no smaller than this many of its effect's data sds


def fit_metric(
    structure: Structure, curvature: Curvature, model: WorkingModel, held: np.ndarray | None = None
) -> Metric:
    """The metric of the working Gaussian, with the head centred on the model's point.

    It gives next to no variance to the head coordinates that are `held`.
    """
    slopes = curvature.value_jacobian(model.coordinates)
    head_mixing = curvature.head_mixing(slopes)
    precision = curvature.likelihood(model, head_mixing)
    conditionals = None
    if len(structure.head) < structure.size:
        conditionals, explained, value_information = _eliminate(
            structure, curvature, model, head_mixing
        )
        drivers = np.searchsorted(structure.head, structure.drivers)
        precision -= explained
        precision[np.ix_(drivers, drivers)] += (slopes.T * value_information) @ slopes
    precision += curvature.head_prior(model.coordinates, np.diagonal(precision))
    if held is not None:
        places = np.searchsorted(structure.head, held)
        precision[places] = precision[:, places] = 0
        precision[places, places] = 1e200
    return Metric(model.coordinates[structure.head], root_of_inverse(precision), conditionals)


def _eliminate(
    structure: Structure,
    curvature: Curvature,
    model: WorkingModel,
    head_mixing: np.ndarray | sp.csr_array,
) -> tuple[Conditionals, np.ndarray, np.ndarray]:
    """The effects' conditionals, the head precision they take, and their weight on the scales."""
    effects, mixing = structure.effects, curvature.effect_mixing
    weighted = mixing.T @ model.gram
    is_dense = len(effects.coordinate) <= _DENSE_EFFECTS
    data = (dense if is_dense else sp.csr_array)(weighted @ mixing)
    prior_precision, prior_mean = curvature.effect_prior(model.coordinates)
    least = _WEAKEST * np.sqrt(prior_precision / np.maximum(data.diagonal(), 1e-8))
    scale = model.values[effects.scale]
    scale = np.where(np.abs(scale) > least, scale, least)
    standardise = _standardiser(structure, model.values, scale, is_dense)

    factor = _lower_factor(data + standardise.T @ (standardise * prior_precision[:, None]))
    coefficients = model.values[effects.coordinate]
    prior_slope = standardise.T @ (prior_precision * (prior_mean - standardise @ coefficients))
    right = np.column_stack([mixing.T @ model.scores + prior_slope, dense(weighted @ head_mixing)])
    solved = _solve(factor.T, right, lower=False)
    centre = coefficients + _solve(factor, solved[:, 0], lower=True)

    # Row i of diag(K) K is effect i's conditional precision given all before it. Taking out its own
    # prior leaves the data's part, which does not change with its scale.
    pivots, own = factor.diagonal(), prior_precision / scale
    rows = factor * pivots[:, None] - standardise * own[:, None]
    weight = np.maximum(rows.diagonal(), 0)
    pull = own * (standardise @ centre - prior_mean)
    head_coupling = pivots[:, None] * solved[:, 1:]
    last_coupled = max(np.flatnonzero(head_coupling.any(axis=0)), default=-1)
    conditionals = Conditionals(
        model.coordinates[structure.head],
        np.column_stack([centre, weight, pull, prior_precision, prior_mean]),
        np.ascontiguousarray(head_coupling[:, : last_coupled + 1]),
        sp.csr_array(np.tril(rows, -1)) if is_dense else sp.tril(rows, k=-1, format="csr"),
    )

    marginal_weight = weight / (prior_precision + scale**2 * weight)
    information = np.bincount(effects.scale, 2 * (scale * marginal_weight) ** 2, len(model.values))
    link_weight = np.repeat(marginal_weight, np.diff(effects.link_start))
    information += np.bincount(effects.link_scale, link_weight, len(model.values))
    return conditionals, solved[:, 1:].T @ solved[:, 1:], information


def _standardiser(
    structure: Structure, values: np.ndarray, scale: np.ndarray, is_dense: bool
) -> Any:
    """The matrix that takes the effects' coefficients to their coordinates."""
    effects = structure.effects
    unscale = np.diag(1 / scale) if is_dense else sp.diags_array(1 / scale, format="csr")
    inverse = term = unscale
    if len(effects.link_source):
        rank = np.zeros(structure.size, dtype=int)
        rank[effects.coordinate] = np.arange(len(scale))
        entries = values[effects.link_scale], rank[effects.link_source], effects.link_start
        links = sp.csr_array(entries, shape=unscale.shape)
        while abs(term := -unscale @ (links @ term)).max() > 0:  # links are triangular
            inverse = inverse + term
    return inverse


def _lower_factor(precision: Any) -> Any:
    """The lower triangular K with K'K = precision: a Cholesky factor taken from the last row up."""
    size = precision.shape[0]
    if isinstance(precision, np.ndarray):
        flipped = (precision * (1 + _RIDGE * np.eye(size)))[::-1, ::-1]
        return scipy.linalg.cholesky(flipped, check_finite=False)[::-1, ::-1]
    if precision.nnz <= size:
        return sp.diags_array(np.sqrt(precision.diagonal()), format="csr")
    if precision.nnz > 0.2 * size**2:
        return sp.csr_array(_lower_factor(precision.toarray()))
    flipped = sp.csr_array(precision + sp.diags_array(_RIDGE * precision.diagonal()))[::-1, ::-1]
    options = {"SymmetricMode": True, "Equil": False}
    lu = splu(flipped.tocsc(), permc_spec="NATURAL", diag_pivot_thresh=0, options=options)
    # SuperLU may reorder along the elimination tree, which changes no entry of the factor.
    upper = sp.csr_array(lu.U * lu.U.diagonal()[:, None] ** -0.5)[lu.perm_c][:, lu.perm_c]
    return sp.csr_array(upper[::-1, ::-1])


def _solve(matrix: Any, right: np.ndarray, lower: bool) -> np.ndarray:
    if isinstance(matrix, np.ndarray):
        return lapack.dtrtrs(matrix, right, lower=lower)[0]
    if matrix.nnz == matrix.shape[0]:
        return (right.T / matrix.diagonal()).T
    return spsolve_triangular(matrix, right, lower=lower)
