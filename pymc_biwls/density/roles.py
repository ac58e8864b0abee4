"""Take coordinates out of the dense head, where a metric holds them better in another way."""

from dataclasses import replace

import numpy as np

from pymc_biwls.matrices import is_small
from pymc_biwls.regression import Regression, Structure, variable_sizes

_MOST_SATURATED = 300  # rows, from which factoring them costs more than the sub-steps that it saves
_VAGUEST = 100  # a prior's sd over the outcomes' size, beyond which that factor loses its digits


def can_take_up_the_noise(regression: Regression) -> bool:
    structure, likelihoods, mixing = regression
    rows = sum(x.rows for x in likelihoods)
    if not 0 < rows <= min(sum(len(x.predictors[0].dense) for x in likelihoods), _MOST_SATURATED):
        return False
    return all(
        family.is_least_squares
        and predictors[-1].is_constant()
        and (mixing[predictors[-1].multipliers].indices != structure.size).any()
        for _, family, predictors, *_ in likelihoods
    )


def with_coefficients(regression: Regression) -> Structure:
    """Those under Normal priors become effects: their sds follow the noise, as no head's can."""
    structure, likelihoods, mixing = regression
    noises = mixing[np.concatenate([x.predictors[-1].multipliers for x in likelihoods])].indices
    stays = [noises, structure.head_with_terms, structure.drivers, structure.products.ravel()]
    new = np.setdiff1d(structure.head, np.concatenate(stays))
    vaguest = _VAGUEST * max(abs(x.outcomes[0]).max() for x in likelihoods)
    return structure.with_effects(new[structure.priors.precision[new] * vaguest**2 > 1])


def with_sparse_effects(structure: Structure, in_dense_columns: np.ndarray) -> Structure:
    """A large variable whose columns are all sparse becomes effects, with a scale of 1."""
    sizes = variable_sizes(structure.blocks)
    unread = np.flatnonzero(structure.priors.is_unread)
    stays = np.concatenate(
        [in_dense_columns, structure.drivers, structure.products.ravel(), unread]
    )
    new = np.setdiff1d(structure.head, stays)
    return structure.with_effects(new[[not is_small(size, size) for size in sizes[new].tolist()]])


def with_local_scales(structure: Structure) -> Structure:
    """A large variable that does nothing but scale effects leaves the dense head."""
    scales = structure.drivers[
        ~(structure.is_curved | structure.priors.is_unread)[structure.drivers]
    ]
    sizes = variable_sizes(structure.blocks)[scales].tolist()
    local = scales[np.array([not is_small(size, size) for size in sizes], dtype=bool)]
    head, drivers = (np.setdiff1d(x, local) for x in (structure.head, structure.drivers))
    return replace(structure, head=head, drivers=drivers, local_scales=local)
