"""A row's log density as a quadratic in its predictors, plus a remainder that has a bound.

Each formula takes the family, lists with a scalar for each predictor, and the row's outcomes.
"""

from collections.abc import Sequence
from itertools import combinations_with_replacement

import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pymc_biwls.families.base import Family
from pymc_biwls.families.derivatives import derivative
from pymc_biwls.families.envelope import Span

Scalars = Sequence[Variable]

FLOOR = 0.02
"""The share of a row's bound that holds however short the move, which leaves room for rounding."""

_ROUNDING = 1e-12  # relative to a row's terms: a hundred times the error of our functions
_MARGIN = 1.001  # for rounding in the reaches, and in the bound itself


def weight_pairs(predictors: int) -> list[tuple[int, int]]:
    """The order in which a row's weights are stored."""
    return list(combinations_with_replacement(range(predictors), 2))


def value_and_scores(family: Family, etas: Scalars, outcomes: Scalars) -> list[Variable]:
    row = family.row(*etas, *outcomes)
    return [row.log_density + (0 if row.factor is None else pt.log(row.factor)), *row.scores]


def _curvatures(scores: Scalars, etas: Scalars) -> dict[tuple[int, int], Variable]:
    """Minus the second derivatives themselves, where a family's weights only resemble them."""
    slopes = {(k, m): derivative(scores[k], etas[m]) for k, m in weight_pairs(len(etas))}
    return {x: pt.constant(0.0) if slope is None else -slope for x, slope in slopes.items()}


def expansion(family: Family, etas: Scalars, reaches: Scalars, outcomes: Scalars) -> list[Variable]:
    """A bound B, the scores and the curvatures.

    For two moves that take shares ρ and ρ* of the `reaches`, `remainder_change` is at most
    B (ρ³ + ρ*³ + FLOOR) in size.
    """
    assert family.envelope is not None
    _, *scores = value_and_scores(family, etas, outcomes)
    curvatures = _curvatures(scores, etas)
    envelope = family.envelope(*map(Span, etas, reaches, strict=True), *outcomes)
    terms = 1 + envelope.size + envelope.first + envelope.second
    for k, (eta, reach) in enumerate(zip(etas, reaches, strict=True)):
        terms += abs(eta) * (abs(scores[k]) + abs(curvatures[k, k]) * reach)
    bound = _MARGIN / 6 * envelope.third + _ROUNDING / FLOOR * terms
    return [bound, *scores, *curvatures.values()]


def remainder_change(
    family: Family, etas: Scalars, before: Scalars, after: Scalars, outcomes: Scalars
) -> list[Variable]:
    """From one move away from `etas` to another."""
    _, *scores = value_and_scores(family, etas, outcomes)
    curvatures = _curvatures(scores, etas)

    def remainder(move: Scalars) -> Variable:
        t = [x - move[0] for x in move] if family.has_free_level else move
        value, *_ = value_and_scores(family, list(map(pt.add, etas, t, strict=True)), outcomes)
        bend = sum((0.5 if k == m else 1) * x * t[k] * t[m] for (k, m), x in curvatures.items())
        return value - sum(map(pt.mul, scores, t, strict=True)) + bend

    return [remainder(after) - remainder(before)]
