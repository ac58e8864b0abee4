"""Poisson and negative binomial counts under the log link, with and without extra zeros."""

from collections.abc import Callable
from functools import partial
from typing import Any

import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pymc_biwls.families.base import Family, Row, register
from pymc_biwls.families.envelope import (
    LARGEST_SKEW,
    Envelope,
    Span,
    exp,
    line,
    softplus,
    tight_softplus,
)
from pymc_biwls.families.special import bounded_exp, log_gamma_ratio, logit, shape_information


def poisson_row(eta: Variable, y: Variable) -> Row:
    mean = bounded_exp(eta)
    return Row(y * eta - mean, [y - mean], {(0, 0): mean})


def poisson_envelope(eta: Span, y: Variable) -> Envelope:
    return line(eta).times(y) + exp(eta)


def negative_binomial_row(eta: Variable, log_alpha: Variable, y: Variable) -> Row:
    alpha = bounded_exp(log_alpha)
    share, log_excess = pt.sigmoid(eta - log_alpha), pt.softplus(eta - log_alpha)
    ratio, ratio_slope = log_gamma_ratio(log_alpha, y)
    alpha_score = ratio_slope + (y + alpha) * share - alpha * log_excess
    # Half the Gamma limit of the information, and half its one-row estimate, which sparse counts
    # need: their information is far above that limit's.
    alpha_weight = share**2 * shape_information(alpha) * alpha / (alpha + 0.5)
    return Row(
        ratio + y * eta - (y + alpha) * log_excess,
        [y - (y + alpha) * share, alpha_score],
        {
            (0, 0): alpha * share,
            (1, 1): 0.5 * (alpha_weight + alpha_score**2 / (1 + abs(alpha_score) / 4)),
        },
    )


def negative_binomial_envelope(eta: Span, log_alpha: Span, y: Variable) -> Envelope:
    # The ratio of Gamma functions is the sum of softplus(log j - log alpha) for 0 < j < y.
    slope = pt.minimum(y, 0.5 * y * y * pt.exp(-log_alpha.low))
    size = (y + pt.exp(log_alpha.high)) * (1 + log_alpha.farthest + pt.log1p(y)) * (y > 0)
    ratio = line(log_alpha).inside(
        Envelope(size, slope, slope, pt.minimum(slope, LARGEST_SKEW * y))
    )
    excess = (Envelope(y) + exp(log_alpha)) * tight_softplus(eta - log_alpha)
    return ratio + line(eta).times(y) + excess


def zero_inflated_row(count_row: Callable[..., Row], logit_psi: Variable, *rest: Variable) -> Row:
    """With probability psi the count comes from `count_row`, which is exact at zero."""
    count, is_zero = count_row(*rest), pt.eq(rest[-1], 0)
    log_odds_of_count = logit_psi + count.log_density
    from_count = pt.switch(is_zero, pt.sigmoid(log_odds_of_count), 1.0)
    psi = pt.sigmoid(logit_psi)
    mixed = pt.switch(is_zero, pt.softplus(log_odds_of_count), log_odds_of_count)

    # The information had we known where each zero came from, less what not knowing loses
    zero = count_row(*rest[:-1], pt.constant(0.0, dtype="float64"))
    lost = 0.9 * psi * pt.exp(zero.log_density) * pt.sigmoid(-logit_psi - zero.log_density)
    known = {(k + 1, m + 1): psi * weight for (k, m), weight in count.weights.items()}
    known[0, 0] = psi * pt.sigmoid(-logit_psi)
    slopes = [1.0, *zero.scores]
    return Row(
        mixed - pt.softplus(logit_psi),
        [from_count - psi, *(from_count * score for score in count.scores)],
        {
            (k, m): known.get((k, m), 0.0) - lost * slopes[k] * slopes[m]
            for k in range(len(slopes))
            for m in range(k, len(slopes))
        },
    )


def zero_inflated_envelope(count_envelope: Any, logit_psi: Span, *rest: Any) -> Envelope:
    odds, is_zero = line(logit_psi) + count_envelope(*rest), 1.0 * pt.eq(rest[-1], 0)
    mixed = odds.inside(Envelope(1 + odds.size, 1.0, is_zero / 4, is_zero * LARGEST_SKEW))
    return mixed + softplus(logit_psi)


def _negative_binomial_predictors(alpha: Variable, p: Variable) -> list[Variable]:
    return [pt.log(alpha) - logit(p), pt.log(alpha)]


def _zero_inflated(count: Family) -> Family:
    envelope = partial(zero_inflated_envelope, count.envelope)
    row = partial(zero_inflated_row, count.row)
    return Family(f"ZeroInflated{count.name}", "log", row, envelope=envelope)


_POISSON = Family("Poisson", "log", poisson_row, concave_in=1, envelope=poisson_envelope)
_NEGATIVE_BINOMIAL = Family(
    "NegativeBinomial",
    "log",
    negative_binomial_row,
    concave_in=1,
    envelope=negative_binomial_envelope,
)
register("poisson", _POISSON, lambda mean: [pt.log(mean)])
register("negative_binomial", _NEGATIVE_BINOMIAL, _negative_binomial_predictors)
register(
    "zero_inflated_poisson", _zero_inflated(_POISSON), lambda psi, mean: [logit(psi), pt.log(mean)]
)
register(
    "zero_inflated_negative_binomial",
    _zero_inflated(_NEGATIVE_BINOMIAL),
    lambda psi, alpha, p: [logit(psi), *_negative_binomial_predictors(alpha, p)],
)
