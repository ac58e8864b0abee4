"""Fit a metric to a working model: eliminate the effects, then factor what is left of the head."""

from collections.abc import Sequence

import numpy as np
import scipy.sparse as sp

from pymc_biwls.density.density import WorkingModel
from pymc_biwls.density.stages import for_routines
from pymc_biwls.geometry.curvature import Curvature
from pymc_biwls.geometry.metric import Metric
from pymc_biwls.geometry.transport import Conditionals
from pymc_biwls.matrices import Matrix, compact, dense, diagonal, factor_of, root_of_inverse
from pymc_biwls.regression import Structure

_WEAKEST = 1e-4  # a scale is held no smaller than this many of its effect's data sds


def fit_metric(
    curvature: Curvature, points: Sequence[np.ndarray] | np.ndarray, held: np.ndarray | None = None
) -> Metric:
    """The metric of the working Gaussian, averaged over `points` and centred on their mean.

    It gives next to no variance to the head coordinates that are `held`.
    """
    structure, model = curvature.structure, curvature.density.working_model(points)
    slopes = curvature.value_jacobian(model.coordinates)
    head_mixing = curvature.head_mixing(slopes)
    precision, conditionals = curvature.likelihood(model, head_mixing), None
    if len(structure.head) < structure.size:
        conditionals, explained, value_information = _eliminate(curvature, model, head_mixing)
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
    curvature: Curvature, model: WorkingModel, head_mixing: Matrix
) -> tuple[Conditionals, np.ndarray, np.ndarray]:
    """The effects' conditionals, the head precision they take, and their weight on the scales."""
    structure, mixing = curvature.structure, curvature.effect_mixing
    effects, weighted = structure.effects, mixing.T @ model.gram
    data = compact(weighted @ mixing)
    prior, prior_mean = curvature.effect_prior(model.coordinates)
    least = _WEAKEST * np.sqrt(prior.diagonal() / np.maximum(data.diagonal(), 1e-8))
    scale = model.values[effects.scale]
    scale = np.where(np.abs(scale) > least, scale, least)
    standardise = _standardiser(structure, model.values, scale)

    factor = factor_of(data + standardise.T @ (prior @ standardise))
    coefficients = model.values[effects.coordinate]
    prior_slope = standardise.T @ (prior @ (prior_mean - standardise @ coefficients))
    right = np.column_stack([mixing.T @ model.scores + prior_slope, dense(weighted @ head_mixing)])
    solved = factor.solve(right, transposed=True)
    centre = coefficients + factor.solve(solved[:, 0])

    # Row i of diag(L) L is effect i's conditional precision given all before it. Taking out its own
    # prior leaves the data's part, which does not change with its scale.
    pivots, own = factor.matrix.diagonal(), prior.diagonal() / scale
    rows = factor.matrix * pivots[:, None] - standardise * own[:, None]
    weight, head_coupling = np.maximum(rows.diagonal(), 0), pivots[:, None] * solved[:, 1:]
    last_coupled = max(np.flatnonzero(head_coupling.any(axis=0)), default=-1)
    conditionals = Conditionals(
        head=structure.head,
        head_centre=model.coordinates[structure.head],
        centre=centre,
        weight=weight,
        pull=own * (standardise @ centre - prior_mean),
        prior_precision=prior.diagonal().copy(),
        prior_mean=prior_mean,
        head_coupling=np.ascontiguousarray(head_coupling[:, : last_coupled + 1]),
        coupling=for_routines(sp.tril(rows, k=-1, format="csr")),
    )

    marginal_weight = weight / (prior.diagonal() + scale**2 * weight)
    information = np.bincount(effects.scale, 2 * (scale * marginal_weight) ** 2, len(model.values))
    link_weight = np.repeat(marginal_weight, np.diff(effects.link_start))
    information += np.bincount(effects.link_scale, link_weight, len(model.values))
    return conditionals, solved[:, 1:].T @ solved[:, 1:], information


def _standardiser(structure: Structure, values: np.ndarray, scale: np.ndarray) -> Matrix:
    """The matrix that takes the effects' coefficients to their coordinates."""
    effects = structure.effects
    inverse = term = unscale = diagonal(1 / scale)
    if len(effects.link_source):
        rank = np.zeros(structure.size, dtype=int)
        rank[effects.coordinate] = np.arange(len(scale))
        entries = values[effects.link_scale], rank[effects.link_source], effects.link_start
        links = sp.csr_array(entries, shape=unscale.shape)
        while abs(term := -unscale @ (links @ term)).max() > 0:  # links are triangular
            inverse = inverse + term
    return inverse
