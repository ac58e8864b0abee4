"""What a family is, and the register of built-in ones."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from pytensor.graph.basic import Variable

from pymc_biwls.families.envelope import Envelope


class Row(NamedTuple):
    """The mathematics of one row, as scalar graphs that stay finite far into the tails."""

    log_density: Variable
    """Up to a term that is free of the predictors."""
    scores: Sequence[Variable]
    """The derivative of `log_density` in each predictor."""
    weights: dict[tuple[int, int], Variable]
    """The upper triangle of a positive semi-definite curvature; absent entries are zero.

    Weights shape the proposal only, so an approximation costs speed and never accuracy.
    """
    factor: Variable | None = None
    """A number in [1/2, 1] whose log adds to `log_density`: a block then needs one log, not 256."""


@dataclass(frozen=True)
class Family:
    """A likelihood and link. `row` takes the predictors, then the outcomes."""

    name: str
    link: str
    row: Callable[..., Row]
    statistics: Callable[..., Sequence[np.ndarray]] = lambda *outcomes: outcomes
    """Turns the outcomes into the columns that `row` takes, once, before sampling."""
    is_least_squares: bool = False
    """Whether the first predictor enters only as a multiple of its squared residual."""
    concave_in: float = 0
    """In how many leading predictors the log density is known to be concave, given the rest."""
    has_valleys: bool = False
    """Whether a single row may have several peaks in a predictor."""
    envelope: Callable[..., Envelope] | None = None
    """Of the log density, from a `Span` for each predictor and the outcomes, if one is proven."""
    has_free_level: bool = False
    """Whether adding one number to all predictors changes nothing."""
    generic_key: str | None = None
    """The hash of a generic family's graph, which tells it apart in the compile cache."""

    @property
    def is_generic(self) -> bool:
        return self.generic_key is not None


class Spelling(NamedTuple):
    """How one of PyMC's distributions maps to a family."""

    family: Family
    predictors: Callable[..., Sequence[Variable]]
    """The family's predictors, from the distribution's parameters."""
    data_parameters: int
    """How many leading parameters are data, which follow the observed values as outcomes."""


SPELLINGS: dict[str, list[Spelling]] = defaultdict(list)
"""By the name of the distribution's random operation, in the order to try them."""


def register(
    distribution: str,
    family: Family,
    predictors: Callable[..., Sequence[Variable]],
    data_parameters: int = 0,
) -> None:
    """Use `family` for `distribution` wherever `predictors` turn out to be linear."""
    SPELLINGS[distribution].append(Spelling(family, predictors, data_parameters))
