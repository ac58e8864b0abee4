"""Proven bounds on a row's derivatives, built up by Leibniz's rule and the chain rule.

Each predictor moves along a line, from the centre of its `Span` by at most the radius. Derivatives
are in the share of that move, so a third derivative of at most M leaves the quadratic expansion
an error of at most M / 6.
"""

import math
from dataclasses import dataclass
from typing import Any

import pytensor.tensor as pt
from pytensor.graph.basic import Variable

Number = Any
"""A scalar graph, or a float."""

LARGEST_SKEW = 1 / (6 * math.sqrt(3))
"""Of the third central moments on [0, 1], and so of softplus's third derivative."""


@dataclass(frozen=True)
class Span:
    centre: Number
    radius: Number = 0.0

    def __add__(self, other: Span) -> Span:
        return Span(self.centre + other.centre, self.radius + other.radius)

    def __neg__(self) -> Span:
        return Span(-self.centre, self.radius)

    def __sub__(self, other: Span) -> Span:
        return self + -other

    @property
    def low(self) -> Variable:
        return self.centre - self.radius

    @property
    def high(self) -> Variable:
        return self.centre + self.radius

    @property
    def nearest(self) -> Variable:
        """The least distance from zero."""
        return pt.maximum(abs(self.centre) - self.radius, 0.0)

    @property
    def farthest(self) -> Variable:
        return abs(self.centre) + self.radius


@dataclass(frozen=True)
class Envelope:
    """Bounds on the absolute values of a function and of its first three derivatives.

    Terms add whatever their signs, so `size` also bounds the numbers in which rounding occurs.
    """

    size: Number
    first: Number = 0.0
    second: Number = 0.0
    third: Number = 0.0

    def parts(self) -> tuple:
        return self.size, self.first, self.second, self.third

    def __add__(self, other: Envelope) -> Envelope:
        return Envelope(*(x + y for x, y in zip(self.parts(), other.parts(), strict=True)))

    def __mul__(self, other: Envelope) -> Envelope:
        f, g = self.parts(), other.parts()
        return Envelope(
            *(sum(math.comb(n, k) * f[k] * g[n - k] for k in range(n + 1)) for n in range(4))
        )

    def times(self, number: Number) -> Envelope:
        """For a number that is not negative."""
        return Envelope(*(number * x for x in self.parts()))

    def inside(self, outer: Envelope) -> Envelope:
        """Of g(f), where `outer` bounds g and its own derivatives over the values of f."""
        _, f1, f2, f3 = self.parts()
        g0, g1, g2, g3 = outer.parts()
        return Envelope(g0, g1 * f1, g2 * f1**2 + g1 * f2, g3 * f1**3 + 3 * g2 * f1 * f2 + g1 * f3)


def line(x: Span) -> Envelope:
    return Envelope(x.farthest, x.radius)


def exp(x: Span) -> Envelope:
    return line(x).inside(Envelope(*[pt.exp(x.high)] * 4))


def logistic_bends(x: Span) -> tuple[Variable, Variable]:
    """Bounds on pq and |pq(q - p)|, which are softplus's second and third derivatives."""
    spread = pt.sigmoid(x.nearest) * pt.sigmoid(-x.nearest)
    return spread, pt.minimum(spread * pt.minimum(x.farthest / 2, 1.0), LARGEST_SKEW)


def softplus(x: Span) -> Envelope:
    return line(x).inside(Envelope(pt.maximum(x.high, 0) + 1, 1.0, *logistic_bends(x)))


def tight_softplus(x: Span) -> Envelope:
    """For a factor of a product, where it matters that softplus can be small."""
    return line(x).inside(Envelope(pt.softplus(x.high), pt.sigmoid(x.high), *logistic_bends(x)))


def sigmoid(x: Span) -> Envelope:
    spread, skew = logistic_bends(x)
    return line(x).inside(Envelope(pt.sigmoid(x.high), spread, skew, spread))


def stirling_error(log_x: Envelope, least: Number) -> Envelope:
    """Of μ(x) = log Γ(x) - (x - ½) log x + x - ½ log 2π, for x of at least `least`.

    By Binet's integral its nth derivative has the sign of (-1)ⁿ, and is under n! / (12 xⁿ⁺¹).
    """
    return log_x.inside(Envelope(1, 1, 2, 7).times(1 / (12 * least)))
