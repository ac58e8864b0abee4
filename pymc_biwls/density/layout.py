"""Lay a regression out for speed. Nothing here changes its density."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from pymc_biwls.density.design import Design
from pymc_biwls.density.least_squares import compressed
from pymc_biwls.density.sparsity import stored_for_speed
from pymc_biwls.density.stages import Sparse, for_routines
from pymc_biwls.errors import too_wide
from pymc_biwls.families.base import Family
from pymc_biwls.matrices import is_small
from pymc_biwls.native.user_code import UserCode
from pymc_biwls.regression import MAX_DENSE_COEFFICIENTS, Regression, Structure, variable_sizes

_EFFECT_WORK = 100  # of a sweep there and back, in dense entries


class Part(NamedTuple):
    """A likelihood, or those of its rows that share a formula."""

    name: str
    family: Family
    design: Design
    is_unsure: bool
    """Whether it may have several peaks in what varies from row to row."""


class Layout(NamedTuple):
    structure: Structure
    parts: list[Part]
    mixing: sp.csr_array
    """From the values to the multipliers of all designs' columns, in their order."""
    products: tuple[Sparse, Sparse, Sparse]
    """For routines: `mixing`, its transpose, and the Normal prior's precision."""
    leaf_code: list[UserCode]
    term_code: list[UserCode]

    @property
    def work(self) -> int:
        """The cost of one evaluation, in units of one dense entry of a design."""
        rows, head = sum(part.design.work for part in self.parts), len(self.structure.head)
        return rows + head**2 + _EFFECT_WORK * (self.structure.size - head)


def lay_out(regression: Regression, with_effects: bool = True) -> Layout:
    structure, likelihoods, mixing = regression
    parts, dense, order = [], [], []
    for likelihood in likelihoods:
        predictors, outcomes = [], likelihood.outcomes
        for predictor in likelihood.predictors:
            predictor, mixing = stored_for_speed(predictor, mixing)
            predictors.append(predictor)
        if likelihood.family.is_least_squares:
            predictors, outcomes = compressed(predictors, outcomes)
        design = Design(predictors, outcomes, likelihood.rows)
        concave = likelihood.family.concave_in
        loose = [x for k, x in enumerate(predictors) if k >= concave and not design.is_shared[k]]
        rows = (np.append(x.dense_multipliers, x.sparse_multipliers) for x in loose)
        is_unsure = not concave or any((mixing[x].indices != structure.size).any() for x in rows)
        parts.append(Part(likelihood.name, likelihood.family, design, is_unsure))
        dense += (own := [x.dense_multipliers for x in predictors])
        order += [*own, *(x.sparse_multipliers for x in predictors)]
    if with_effects and not is_small(len(structure.head), len(structure.head)):
        structure = _with_sparse_effects(structure, mixing[np.concatenate(dense)].indices)
    if len(structure.head) > MAX_DENSE_COEFFICIENTS:
        raise too_wide(parts[0].name, len(structure.head), MAX_DENSE_COEFFICIENTS)
    leaves, terms = [leaf for leaf, _ in structure.leaves], structure.priors.other_terms
    code = ([UserCode(*piece) for piece in pieces] for pieces in (leaves, terms))
    mixing = mixing[np.concatenate(order)]
    there, back, prior = map(for_routines, (mixing, mixing.T.tocsr(), structure.priors.precision))
    return Layout(structure, parts, mixing, (there, back, prior), *code)


def _with_sparse_effects(structure: Structure, in_dense_columns: np.ndarray) -> Structure:
    """A large variable whose columns are all sparse becomes effects, with a scale of 1."""
    sizes, effects = variable_sizes(structure.blocks), structure.effects
    stays = np.concatenate([in_dense_columns, structure.drivers, structure.products.ravel()])
    new = np.setdiff1d(structure.head, stays)
    new = new[[not is_small(size, size) for size in sizes[new].tolist()]]
    coordinate = np.append(effects.coordinate, new)
    order = np.argsort(sizes[coordinate], kind="stable")
    links = np.append(np.diff(effects.link_start), np.zeros_like(new))[order]
    effects = effects._replace(
        coordinate=coordinate[order],
        scale=np.append(effects.scale, np.full_like(new, structure.size))[order],
        link_start=np.append(0, links.cumsum()),
    )
    return replace(structure, effects=effects, head=np.setdiff1d(structure.head, new))
