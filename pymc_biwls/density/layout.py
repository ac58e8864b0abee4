"""Lay a regression out for speed. Nothing here changes its density."""

from collections.abc import Container
from itertools import accumulate, pairwise
from typing import NamedTuple, Protocol

import numpy as np
import scipy.sparse as sp

from pymc_biwls.density import many_classes
from pymc_biwls.density.design import Design
from pymc_biwls.density.field_layout import FieldLayout, lay_out_fields
from pymc_biwls.density.least_squares import compressed
from pymc_biwls.density.roles import (
    can_take_up_the_noise,
    with_coefficients,
    with_local_scales,
    with_sparse_effects,
)
from pymc_biwls.density.runs import Runs
from pymc_biwls.density.sparsity import stored_for_speed
from pymc_biwls.density.stages import Quadratic
from pymc_biwls.errors import check_memory, too_wide
from pymc_biwls.families.base import Family
from pymc_biwls.matrices import block_diagonal, is_small
from pymc_biwls.native.user_code import UserCode
from pymc_biwls.regression import (
    MAX_DENSE_COEFFICIENTS,
    Regression,
    Structure,
)

_EFFECT_WORK, _FIELD_WORK = 100, 400  # of an effect's sweeps there and back, in dense entries
_ROWS_PER_PAIR = 8  # of columns: a sample needs about p³/√n rows, each at 40 times the cost
_COLUMNS_PER_ROW = 3
_TALL_WORK = 5e5  # from which a thousand passes take longer than bounding the rows


class Bounds(NamedTuple):
    """Of the light rows' remainders, while `root @ (multipliers - centre)` is shorter than 1."""

    root: np.ndarray
    cumulative: np.ndarray
    """From 0, over all the rows, or to the total of distant ones. A heavy one adds nothing."""
    work: float
    """The cost of a sample of the rows."""


class DistantRows(Protocol):
    """A design that is not in memory."""

    rows: int

    def log_density(self, multipliers: np.ndarray) -> float: ...

    def drawn(self, count: int) -> tuple[Design, np.ndarray]:
        """Light rows, each drawn afresh in proportion to its bound; and their bounds."""


class LightRows(NamedTuple):
    """The rows of `whole` for which a quadratic stands in the sub-steps."""

    whole: Design | DistantRows
    quadratic: Quadratic
    bounds: Bounds | None = None


class Part(NamedTuple):
    """A likelihood, or those of its rows that share a formula."""

    name: str
    family: Family
    design: Design
    is_unsure: bool
    """Whether it may have several peaks in what varies from row to row."""
    light: LightRows | None = None
    """With these, `design` has the heavy rows alone."""

    @property
    def work(self) -> int:
        return self.design.work + bool(self.light) * self.design.columns**2

    @property
    def is_looped(self) -> bool:
        return many_classes.is_looped(self.family, len(self.design.is_shared))

    def stored(self) -> Part:
        if self.design.is_borrowed:
            check_memory(self.name, self.design.rows * self.design.dense.count)
        return self._replace(design=self.design.stored())


class Layout(NamedTuple):
    structure: Structure
    parts: list[Part]
    mixing: sp.csr_array
    """From the values to the multipliers of all designs' columns, in their order."""
    mixing_runs: Runs
    scale_runs: Runs
    """From the values to each effect's scale."""
    fields: FieldLayout | None
    leaf_code: list[UserCode]
    term_code: list[UserCode]
    is_wide: bool
    """Whether the rows are so few that the effects' metric is best held through them."""
    is_saturated: bool
    """Whether, besides, they are Normal rows whose sampled noise the coefficients can take up."""

    @property
    def spans(self) -> list[slice]:
        """Of each part's columns among the multipliers."""
        edges = accumulate((part.design.columns for part in self.parts), initial=0)
        return [slice(*ends) for ends in pairwise(edges)]

    @property
    def is_tall(self) -> bool:
        """Whether some design is left in the user's arrays, where a pass costs more."""
        return any(part.design.is_borrowed for part in self.parts)

    @property
    def test_work(self) -> float:
        return sum(x.light.bounds.work for x in self.parts if x.light and x.light.bounds)

    @property
    def dispersions(self) -> np.ndarray:
        """The head coordinates that the fields' weights follow."""
        return self.fields.dispersions if self.fields else self.structure.head[:0]

    @property
    def work(self) -> int:
        """The cost of one evaluation, in units of one dense entry of a design."""
        rows, head = sum(part.work for part in self.parts), len(self.structure.head)
        effects, fields = self.structure.size - head, self.structure.fields
        each = _FIELD_WORK + fields.is_dense * effects**2 if fields else _EFFECT_WORK
        return rows * (3 if self.is_wide else 1) + head**2 + each * effects


def lay_out(
    regression: Regression, with_effects: bool = True, as_read: Container[int] = ()
) -> Layout:
    """The likelihoods numbered in `as_read` keep their rows and columns."""
    structure, likelihoods, mixing = regression
    parts, multipliers = [], []
    dense, order = [np.arange(0)], [np.arange(0)]
    for number, likelihood in enumerate(likelihoods):
        predictors, outcomes = list(likelihood.predictors), likelihood.outcomes
        if is_free := number not in as_read:
            for k, predictor in enumerate(predictors):
                predictors[k], mixing = stored_for_speed(predictor, mixing)
            if likelihood.family.is_least_squares:
                predictors, outcomes = compressed(predictors, outcomes)
        design = Design(predictors, outcomes, likelihood.rows, may_merge=is_free)
        concave = likelihood.family.concave_in
        if likelihood.family.is_least_squares and design.is_shared[0]:
            concave = len(predictors)  # around one mean, so is it in the log scale
        loose = [x for k, x in enumerate(predictors) if k >= concave and not design.is_shared[k]]
        values = (mixing[x.multipliers].indices for x in loose)
        is_unsure = not concave or any((x != structure.size).any() for x in values)
        part = Part(likelihood.name, likelihood.family, design, is_unsure)
        if not (with_effects and is_free and _is_tall(design, part.family)):
            part = part.stored()
            part = part._replace(design=part.design.sorted_for_runs()) if is_free else part
        parts.append(part)
        multipliers += [x.multipliers for x in predictors]
        dense += (own := [x.dense_multipliers for x in predictors])
        order += [*own, *(x.sparse_multipliers for x in predictors)]
    is_plain = with_effects and not (structure.fields or len(structure.effects.link_source))
    is_plain &= not any(part.is_looped for part in parts)
    rows = sum(part.design.rows for part in parts)
    columns = sum(part.design.dense.count for part in parts)
    is_saturated = is_plain and not as_read and can_take_up_the_noise(regression)
    has_few_rows = is_saturated or (is_plain and is_wide(rows, columns))
    if is_saturated:
        structure = with_coefficients(regression)
    if with_effects and not is_small(len(structure.head), len(structure.head)):
        in_dense_columns = mixing[np.concatenate(dense[:1] if has_few_rows else dense)].indices
        structure = with_sparse_effects(structure, in_dense_columns)
        structure = structure if structure.fields else with_local_scales(structure)
    uses = [mixing[x].indices for x in multipliers if structure.fields]
    mixing, fields = mixing[np.concatenate(order)], None
    if structure.fields:
        gram = abs(block_diagonal([part.design.plain_gram(crossed=True) for part in parts]))
        structure, fields = lay_out_fields(structure, uses, abs(mixing.T) @ gram @ abs(mixing))
    if len(structure.head) > MAX_DENSE_COEFFICIENTS:
        name = parts[0].name if parts else next(iter(structure.blocks))
        raise too_wide(name, len(structure.head), MAX_DENSE_COEFFICIENTS)
    leaves, terms = [leaf for leaf, _ in structure.leaves], structure.priors.other_terms
    leaf_code, term_code = ([UserCode(*piece) for piece in pieces] for pieces in (leaves, terms))
    runs = Runs.of(mixing), Runs.picking(structure.effects.scale)
    return Layout(
        structure, parts, mixing, *runs, fields, leaf_code, term_code, has_few_rows, is_saturated
    )


def is_long(rows: int, columns: int) -> bool:
    """Whether a sample of rows may well replace the pass, so that the design is hardly read."""
    return rows > _ROWS_PER_PAIR * columns**2


def is_wide(rows: int, columns: int) -> bool:
    """Whether a sweep through the rows costs less than one through a dense triangle."""
    return _COLUMNS_PER_ROW * rows < columns and not is_small(columns, columns)


def _is_tall(design: Design, family: Family) -> bool:
    is_large = is_long(design.rows, design.columns) and design.work > _TALL_WORK
    return is_large and family.envelope is not None
