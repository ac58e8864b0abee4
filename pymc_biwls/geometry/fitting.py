"""Fit a metric to a working model: eliminate the effects, then factor what is left of the head."""

from collections.abc import Sequence

import numpy as np
import scipy.linalg
import scipy.sparse as sp

from pymc_biwls.density.density import WorkingModel
from pymc_biwls.geometry.curvature import Curvature, difference_step
from pymc_biwls.geometry.field_fitting import fit_dense, fit_sparse
from pymc_biwls.geometry.metric import EffectMap, Metric
from pymc_biwls.geometry.transport import Conditionals
from pymc_biwls.geometry.whitening import Whitened
from pymc_biwls.geometry.working_effects import working_effects
from pymc_biwls.matrices import (
    DenseFactor,
    Matrix,
    compact,
    dense,
    diagonal,
    factor_of,
    root_of_inverse,
)
from pymc_biwls.regression import FEW_LINKS, Structure
from pymc_biwls.sparse_cholesky import for_routines

LONGEST_LEAF_STEP = 2.0  # leaves are mostly exponentials, whose linearisation holds no further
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
    precision = curvature.likelihood(model, head_mixing)
    conditionals: EffectMap | None = None
    if structure.fields:
        fit = fit_dense if structure.fields.is_dense else fit_sparse
        working = working_effects(curvature, model, head_mixing)
        conditionals, explained = fit(curvature, working, model.coordinates)
        precision -= explained
    elif len(structure.head) < structure.size:
        conditionals, explained, value_information = _eliminate(curvature, model, head_mixing)
        drivers = np.searchsorted(structure.head, structure.drivers)
        precision -= explained
        precision[np.ix_(drivers, drivers)] += (slopes.T * value_information) @ slopes
    precision += curvature.head_prior(model.coordinates, np.diagonal(precision))
    if structure.fields:
        precision = _with_hyperparameters(curvature, model, conditionals, precision)
    if held is not None:
        places = np.searchsorted(structure.head, held)
        precision[places] = precision[:, places] = 0
        precision[places, places] = 1e200
    return Metric(model.coordinates[structure.head], root_of_inverse(precision), conditionals)


def _with_hyperparameters(
    curvature: Curvature, model: WorkingModel, field_map: EffectMap | None, precision: np.ndarray
) -> np.ndarray:
    """The head's `precision`, with the rows of its drivers and dispersions measured.

    At a fixed u the effects are as good as integrated out, so differences of the gradient give the
    marginal curvature.
    """
    head, density = curvature.structure.head, curvature.density
    is_measured = np.isin(head, [*curvature.structure.drivers, *density.layout.dispersions])
    if not is_measured.any():
        return precision
    centre, identity = model.coordinates[head], np.eye(len(head))
    whitened = Whitened(density, Metric(centre, DenseFactor(identity), field_map))
    here, rows = whitened.through(model.coordinates), []
    for k in np.flatnonzero(is_measured):
        u, step = here.u.copy(), difference_step(centre[k])
        u[k] += step
        rows.append((here.gradient - whitened.at(u).gradient)[: len(head)] / step)
    if not np.isfinite(rows).all():
        return precision

    own, cross = np.array(rows)[:, is_measured], np.array(rows)[:, ~is_measured]
    through_rest = cross @ root_of_inverse(precision[np.ix_(~is_measured, ~is_measured)]).matrix
    explained = through_rest @ through_rest.T
    values, vectors = scipy.linalg.eigh((own + own.T) / 2 - explained)
    brake = np.diag(abs(here.gradient[: len(head)][is_measured])) / LONGEST_LEAF_STEP
    precision = precision.copy()
    precision[np.ix_(is_measured, is_measured)] = (
        explained + (vectors * abs(values)) @ vectors.T + brake
    )
    precision[np.ix_(is_measured, ~is_measured)] = cross
    precision[np.ix_(~is_measured, is_measured)] = cross.T
    return precision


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
    shifts = factor.solve(solved)
    centre = coefficients + shifts[:, 0]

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
    return conditionals, right[:, 1:].T @ shifts[:, 1:], information


def _standardiser(structure: Structure, values: np.ndarray, scale: np.ndarray) -> Matrix:
    """The matrix that takes the effects' coefficients to their coordinates."""
    effects = structure.effects
    inverse = term = unscale = diagonal(1 / scale)
    if len(effects.link_source):
        rank = np.zeros(structure.size, dtype=int)
        rank[effects.coordinate] = np.arange(len(scale))
        entries = values[effects.link_scale], rank[effects.link_source], effects.link_start
        links = sp.csr_array(entries, shape=unscale.shape)
        if np.diff(effects.link_start).max() > max(FEW_LINKS, len(scale) / 100):  # a long series
            whole = np.diag(scale) + links.toarray()
            return compact(DenseFactor(whole).solve(np.eye(len(scale))))
        while abs(term := -unscale @ (links @ term)).max() > 0:  # links are triangular
            inverse = inverse + term
    return inverse
