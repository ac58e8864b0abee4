"""Stable pieces that several families share."""

import math
from typing import NamedTuple

import pytensor.tensor as pt
from pytensor.graph.basic import Variable


class Tails(NamedTuple):
    """A latent distribution with CDF F and density f, at one point."""

    log_below: Variable  # log F
    log_above: Variable  # log (1 - F)
    rate_below: Variable  # f / F
    rate_above: Variable  # f / (1 - F)


def logistic_tails(x: Variable) -> Tails:
    return Tails(-pt.softplus(-x), -pt.softplus(x), pt.sigmoid(-x), pt.sigmoid(x))


def normal_tails(x: Variable) -> Tails:
    scaled_tail = 0.5 * pt.erfcx(abs(x) * math.sqrt(0.5))
    kernel = pt.exp(-0.5 * x * x)
    log_small, log_large = pt.log(scaled_tail) - 0.5 * x * x, pt.log1p(-scaled_tail * kernel)
    rate_small = (1 / math.sqrt(2 * math.pi)) / scaled_tail
    rate_large = (1 / math.sqrt(2 * math.pi)) * kernel / (1 - scaled_tail * kernel)
    return Tails(
        pt.switch(x < 0, log_small, log_large),
        pt.switch(x < 0, log_large, log_small),
        pt.switch(x < 0, rate_small, rate_large),
        pt.switch(x < 0, rate_large, rate_small),
    )


def gumbel_tails(x: Variable) -> Tails:
    """F(x) = 1 - exp(-exp(x)), the inverse of the complementary log-log link."""
    hazard = bounded_exp(x)
    below = -pt.expm1(-hazard)
    far_left = x < -36
    return Tails(
        pt.switch(far_left, x, pt.log(below)),
        -hazard,
        pt.switch(far_left, 1.0, hazard * (1 - below) / below),
        hazard,
    )


def bounded_exp(x: Variable) -> Variable:
    """exp(x), held at exp(300): no posterior lies beyond, and its square is still finite."""
    return pt.exp(pt.minimum(x, 300.0))


def logit(p: Variable) -> Variable:
    return pt.log(p) - pt.log1p(-p)


def probit(p: Variable) -> Variable:
    return -math.sqrt(2) * pt.erfcinv(2 * p)


def cloglog(p: Variable) -> Variable:
    return pt.log(-pt.log1p(-p))


LINKS = {
    "logit": (logit, logistic_tails),
    "probit": (probit, normal_tails),
    "cloglog": (cloglog, gumbel_tails),
}


def log_gamma_ratio(log_a: Variable, y: Variable) -> tuple[Variable, Variable]:
    """log(Γ(a + y) / (Γ(a) aʸ)) and its derivative in log a; both vanish as a grows."""
    a = bounded_exp(pt.maximum(log_a, -300.0))
    direct = pt.gammaln(a + y) - pt.gammaln(a) - y * log_a
    stirling = (a + y - 0.5) * pt.log1p(y / a) - y - y / (12 * a * (a + y))
    slope = a * (pt.psi(a + y) - pt.psi(a)) - y
    return pt.switch(a < 1e4, direct, stirling), pt.switch(a < 1e9, slope, y * (1 - y) / (2 * a))


def trigamma(x: Variable) -> Variable:
    """For a positive x: by recurrence up to x + 12, and there by the asymptotic series."""
    inverse = 1 / (x + 12)
    series = 0.0
    for bernoulli in (-691 / 2730, 5 / 66, -1 / 30, 1 / 42, -1 / 30, 1 / 6):
        series = (series + bernoulli) * inverse**2
    return sum(1 / (x + k) ** 2 for k in range(12)) + inverse * (1 + inverse / 2 + series)


def shape_information(a: Variable) -> Variable:
    """About a² ψ'(a) - a: the Fisher weight of the log of a Gamma distribution's shape."""
    return 0.5 + 0.5 / (1 + 2.5 * a)
