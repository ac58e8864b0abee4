"""Choose what a model's fields share their factor with, and the order of its elimination."""

from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from pymc_biwls.matrices import Matrix
from pymc_biwls.regression import Structure, coordinates_in, variable_sizes
from pymc_biwls.sparse_cholesky import Cholesky, fill_reducing_order

# Multiply-adds in a factorisation. Beyond these, entries cost more than the sub-steps they save.
_FREE_WORK, _WORK_FOR_AN_EFFECT = 100_000, 40
# Each coefficient in the factor is a full row of it, and their cost grows as their square.
_FEW_FULL_ROWS, _FULL_ROW_WORK = 4, 3000
_MOST_DISPERSIONS = 32  # each takes a pass whenever the metric is fitted


class FieldLayout(NamedTuple):
    dispersions: np.ndarray
    """The head coordinates in predictors that have no effects."""
    order: np.ndarray
    budget: float
    """The multiply-adds beyond which the factor drops entries."""


def lay_out_fields(
    structure: Structure, uses: list[np.ndarray], gram: Matrix
) -> tuple[Structure, FieldLayout]:
    """`uses` holds each predictor's values, and `gram` is not zero where two values share a row.

    An intercept's or a trend's sd changes with the hyperparameters, which the head cannot follow.
    So such coefficients join the factor, if it is complete: their pivots are small differences.
    """
    beside, apart = np.zeros((2, gram.shape[0]), dtype=bool)
    for used in uses:
        (beside if np.isin(used, structure.effects.coordinate).any() else apart)[used] = True
    in_leaves = coordinates_in(
        structure.blocks, [x for x, span in structure.leaves if apart[span].any()]
    )
    dispersions = np.union1d(in_leaves, np.flatnonzero(apart & ~beside))
    dispersions = np.intersect1d(dispersions, structure.head)[:_MOST_DISPERSIONS]

    with_terms = coordinates_in(structure.blocks, structure.priors.other_terms)
    stays = np.concatenate([with_terms, structure.drivers, structure.products.ravel()])
    new = np.setdiff1d(structure.head[beside[structure.head]], stays)
    new = new[np.argsort(variable_sizes(structure.blocks)[new], kind="stable")]
    count = len(structure.effects.coordinate)
    wider = structure.with_effects(
        new[: max(_FEW_FULL_ROWS, int(np.sqrt(2 * _FULL_ROW_WORK / count)))]
    )
    if structure.fields and structure.fields.is_dense:
        return wider, FieldLayout(dispersions, np.arange(len(wider.effects.coordinate)), np.inf)
    order, budget = (
        fill_reducing_order(pattern := _pattern(wider, gram)),
        _FREE_WORK + _WORK_FOR_AN_EFFECT * count,
    )
    if Cholesky(pattern[order][:, order], budget).is_exact:
        return wider, FieldLayout(dispersions, order, budget)
    return structure, FieldLayout(
        dispersions, fill_reducing_order(_pattern(structure, gram)), budget
    )


def _pattern(structure: Structure, gram: Matrix) -> sp.csr_array:
    """A positive definite matrix with the pattern of the effects' precision."""
    assert structure.fields is not None
    effects, ties, size = structure.effects, structure.fields.precision, gram.shape[0]
    owners = np.repeat(effects.coordinate, np.diff(effects.link_start))
    links, tied = (
        sp.csr_array((np.ones(len(rows)), (rows, columns)), shape=(size, size))
        for rows, columns in ((owners, effects.link_source), (ties.row, ties.column))
    )
    lifting = (sp.eye_array(size, format="csr") + links)[:, effects.coordinate]
    pattern = sp.csr_array(
        lifting.T @ sp.csr_array(gram) @ lifting + tied[effects.coordinate][:, effects.coordinate]
    )
    pattern.data[:] = 1.0
    return pattern + len(effects.coordinate) * sp.eye_array(len(effects.coordinate), format="csr")
