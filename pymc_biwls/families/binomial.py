"""Bernoulli and Binomial outcomes under the logit, probit and complementary log-log links."""

from collections.abc import Callable
from functools import partial

import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pymc_biwls.families.base import Family, Row, register
from pymc_biwls.families.envelope import Envelope, Span, line, softplus
from pymc_biwls.families.latent import LATENTS, Latent
from pymc_biwls.families.special import LINKS, Tails


def logit_row(eta: Variable, y: Variable, trials: Variable) -> Row:
    p = pt.sigmoid(eta)
    return Row(
        y * eta - trials * pt.softplus(eta),
        [y - trials * p],
        {(0, 0): trials * p * pt.sigmoid(-eta)},
    )


def bernoulli_logit_row(eta: Variable, y: Variable) -> Row:
    row = logit_row(eta, y, pt.constant(1.0))
    return row._replace(log_density=y * eta - pt.maximum(eta, 0), factor=pt.sigmoid(abs(eta)))


def latent_row(
    tails: Callable[[Variable], Tails], eta: Variable, y: Variable, trials: Variable | float = 1.0
) -> Row:
    at = tails(eta)
    return Row(
        y * at.log_below + (trials - y) * at.log_above,
        [y * at.rate_below - (trials - y) * at.rate_above],
        {(0, 0): trials * at.rate_below * at.rate_above},
    )


def latent_envelope(
    latent: Latent, eta: Span, y: Variable, trials: Variable | float = 1.0
) -> Envelope:
    return latent.below(eta).times(y) + latent.above(eta).times(trials - y)


def logit_envelope(eta: Span, y: Variable, trials: Variable | float = 1.0) -> Envelope:
    return line(eta).times(y) + softplus(eta).times(trials)


def _predictors(link: Callable[[Variable], Variable], p: Variable) -> list[Variable]:
    return [link(p)]


_LOGIT_ROWS: list[Callable[..., Row]] = [bernoulli_logit_row, logit_row]

for _name, (_link, _tails) in LINKS.items():
    _single, _many = [partial(latent_row, _tails)] * 2 if _name != "logit" else _LOGIT_ROWS
    _undo = partial(_predictors, _link)
    _envelope = partial(latent_envelope, LATENTS[_name]) if _name != "logit" else logit_envelope
    _family = partial(Family, link=_name, concave_in=1, envelope=_envelope)
    register("bernoulli", _family("Bernoulli", row=_single), _undo)
    register("binomial", _family("Binomial", row=_many), _undo, 1)
