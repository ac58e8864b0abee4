"""Fit a metric to a working model: eliminate the effects, then factor what is left of the head."""

import numpy as np
import scipy.linalg
import scipy.sparse as sp
from scipy.sparse.linalg import splu, spsolve_triangular

from pymc_biwls.engine.curvature import Curvature, WorkingModel, dense
from pymc_biwls.engine.metric import Conditionals, Metric, root_of_inverse
from pymc_biwls.structure import Structure

_DENSE_EFFECTS = 150  # up to this many effects, LAPACK is faster than SuperLU
_WEAKEST = 1e-4  # a scale is held no smaller than this many of its effect's data sds


def fit_metric(structure: Structure, curvature: Curvature, model: WorkingModel) -> Metric:
    """The metric of the working Gaussian, with the head centred on the model's point."""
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
    return Metric(model.coordinates[structure.head], root_of_inverse(precision), conditionals)


def _eliminate(
    structure: Structure,
    curvature: Curvature,
    model: WorkingModel,
    head_mixing: np.ndarray | sp.csr_array,
) -> tuple[Conditionals, np.ndarray, np.ndarray]:
    """The effects' conditionals, the head precision they take, and their weight on the scales."""
    effects = structure.effects
    mixing = structure.mixing[:, effects.coordinate]
    weighted = mixing.T @ model.gram
    data = sp.csr_array(weighted @ mixing)
    prior_precision, prior_mean = curvature.effect_prior(model.coordinates)
    least = _WEAKEST * np.sqrt(prior_precision / np.maximum(data.diagonal(), 1e-8))
    scale = model.values[effects.scale]
    scale = np.where(np.abs(scale) > least, scale, least)
    standardise = _standardiser(structure, model.values, scale)

    factor = _lower_factor(data + standardise.T @ (standardise * prior_precision[:, None]))
    coefficients = model.values[effects.coordinate]
    prior_slope = standardise.T @ (prior_precision * (prior_mean - standardise @ coefficients))
    right = np.column_stack([mixing.T @ model.scores + prior_slope, dense(weighted @ head_mixing)])
    solved = _solve(factor.T, right, lower=False)
    centre = coefficients + _solve(factor, solved[:, 0], lower=True)

    # Row i of diag(K) K is effect i's conditional precision given all before it. Taking out its own
    # prior leaves the data's part, which does not change with its scale.
    pivots, own = factor.diagonal(), prior_precision / scale
    rows = sp.csr_array(factor * pivots[:, None] - standardise * own[:, None])
    weight = np.maximum(rows.diagonal(), 0)
    pull = own * (standardise @ centre - prior_mean)
    head_coupling = pivots[:, None] * solved[:, 1:]
    last_coupled = max(np.flatnonzero(head_coupling.any(axis=0)), default=-1)
    conditionals = Conditionals(
        model.coordinates[structure.head],
        np.column_stack([centre, weight, pull, prior_precision, prior_mean]),
        np.ascontiguousarray(head_coupling[:, : last_coupled + 1]),
        sp.tril(rows, k=-1, format="csr"),
    )

    marginal_weight = weight / (prior_precision + scale**2 * weight)
    information = np.bincount(effects.scale, 2 * (scale * marginal_weight) ** 2, len(model.values))
    link_weight = np.repeat(marginal_weight, np.diff(effects.link_start))
    information += np.bincount(effects.link_scale, link_weight, len(model.values))
    return conditionals, solved[:, 1:].T @ solved[:, 1:], information


def _standardiser(structure: Structure, values: np.ndarray, scale: np.ndarray) -> sp.csr_array:
    """The matrix that takes the effects' coefficients to their coordinates."""
    effects = structure.effects
    inverse = term = unscale = sp.diags_array(1 / scale, format="csr")
    if len(effects.link_source):
        rank = np.zeros(structure.size, dtype=int)
        rank[effects.coordinate] = np.arange(len(scale))
        entries = values[effects.link_scale], rank[effects.link_source], effects.link_start
        links = sp.csr_array(entries, shape=unscale.shape)
        while (term := -unscale @ (links @ term)).nnz:  # ends, because links are triangular
            inverse = inverse + term
    return inverse


def _lower_factor(precision: sp.csr_array) -> sp.csr_array:
    """The lower triangular K with K'K = precision: a Cholesky factor taken from the last row up."""
    size = precision.shape[0]
    if precision.nnz <= size:
        return sp.diags_array(np.sqrt(precision.diagonal()), format="csr")
    flipped = precision[::-1, ::-1] + sp.diags_array(1e-12 * precision.diagonal()[::-1])
    if size <= _DENSE_EFFECTS or precision.nnz > 0.2 * size**2:
        upper = sp.csr_array(scipy.linalg.cholesky(flipped.toarray(), check_finite=False))
    else:
        options = {"SymmetricMode": True, "Equil": False}
        lu = splu(flipped.tocsc(), permc_spec="NATURAL", diag_pivot_thresh=0, options=options)
        # SuperLU may reorder along the elimination tree, which changes no entry of the factor.
        upper = sp.csr_array(lu.U * lu.U.diagonal()[:, None] ** -0.5)[lu.perm_c][:, lu.perm_c]
    return sp.csr_array(upper[::-1, ::-1])


def _solve(matrix: sp.sparray, right: np.ndarray, lower: bool) -> np.ndarray:
    if matrix.nnz == matrix.shape[0]:
        return (right.T / matrix.diagonal()).T
    return spsolve_triangular(matrix, right, lower=lower)
