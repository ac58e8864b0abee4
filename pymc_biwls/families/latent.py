"""Envelopes of the latent distributions behind the links, with CDF F and density f."""

from collections.abc import Callable
from typing import NamedTuple

import pytensor.tensor as pt
from pytensor.graph.basic import Variable

from pymc_biwls.families.envelope import Envelope, Span, exp, line, logistic_bends, softplus

_NORMAL_SKEW = 0.3  # the third derivative of log Φ peaks at 0.2958, near 1
_GUMBEL_SKEW = 1.43  # H³ / (exp(H) - 1) peaks at 1.4215


class Latent(NamedTuple):
    below: Callable[[Span], Envelope]  # log F
    above: Callable[[Span], Envelope]  # log (1 - F)
    slopes: Callable[[Span], tuple]  # the first three derivatives of log f


def _logistic_slopes(x: Span) -> tuple:
    return 1.0, *(2 * bend for bend in logistic_bends(x))


def _normal_below(x: Span) -> Envelope:
    """With h = φ/Φ, the third derivative is h((x + h)(x + 2h) - 1); h < 0.8 exp(-x²/2) if x > 0."""
    low = pt.maximum(x.low, 1.0)  # from where that bound falls
    falling = 0.8 * pt.exp(-0.5 * low**2) * (low + 0.8) * (low + 1.6)
    reach = 1 + x.farthest
    return line(x).inside(Envelope(reach**2, reach, 1.0, pt.minimum(falling, _NORMAL_SKEW)))


def _gumbel_below(x: Span) -> Envelope:
    """With H = exp(x) and g = H / (exp(H) - 1), the third derivative is g(w(w + g) - H).

    There w = H + g - 1 lies between 0 and H, and g is under exp(-H/2).
    """
    high: Variable = pt.exp(x.high)
    third = pt.exp(-0.5 * pt.exp(x.low)) * pt.maximum(high, high**2)
    return line(x).inside(
        Envelope(1 + x.farthest + high, 1.0, 1.0, pt.minimum(third, _GUMBEL_SKEW))
    )


LATENTS = {
    "logit": Latent(lambda x: softplus(-x), softplus, _logistic_slopes),
    "probit": Latent(_normal_below, lambda x: _normal_below(-x), lambda x: (x.farthest, 1.0, 0.0)),
    "cloglog": Latent(_gumbel_below, exp, lambda x: (1 + pt.exp(x.high), *[pt.exp(x.high)] * 2)),
}
