"""Fit a metric to a working model: eliminate the effects, then factor what is left of the head."""

from collections.abc import Sequence

import numpy as np
import scipy.linalg

from pymc_biwls.density.density import WorkingModel
from pymc_biwls.geometry.curvature import Curvature, difference_step
from pymc_biwls.geometry.elimination import eliminate
from pymc_biwls.geometry.field_fitting import fit_dense, fit_sparse
from pymc_biwls.geometry.metric import Diagonal, EffectMap, Metric
from pymc_biwls.geometry.whitening import Whitened
from pymc_biwls.geometry.working_effects import working_effects
from pymc_biwls.matrices import (
    Factor,
    root_of_inverse,
)

LONGEST_LEAF_STEP = 2.0  # leaves are mostly exponentials, whose linearisation holds no further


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
    elif len(structure.effects.coordinate):
        conditionals, explained, value_information = eliminate(curvature, model, head_mixing)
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
    local = Diagonal(
        model.coordinates[structure.local_scales], np.ones(len(structure.local_scales))
    )
    return Metric(
        model.coordinates[structure.head], root_of_inverse(precision), conditionals, local
    )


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
    whitened = Whitened(density, Metric(centre, Factor(identity), field_map))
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
