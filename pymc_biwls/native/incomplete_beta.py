"""The incomplete beta function at everyday shapes, several times faster than SciPy's."""

from collections.abc import Callable

from pymc_biwls.native.routine import loop
from pymc_biwls.native.vector_math import exp, log, log1p

_LEAST_SHAPE, _MOST_SHAPE = 0.05, 200.0  # beyond which a complement, or the log of B, would cancel
_MOST_STEPS = 100  # the fraction needs about four times the root of the larger shape


@loop
def _fraction(a: float, b: float, x: float) -> float:
    """The continued fraction of DLMF 8.17.22, two terms to a step, rescaled after each."""
    top, bottom, value = 0.0, 1.0, 1.0
    for m in range(_MOST_STEPS):
        odd = -(a + m) * (a + b + m) * x / ((a + 2 * m) * (a + 2 * m + 1))
        even = (m + 1) * (b - m - 1) * x / ((a + 2 * m + 1) * (a + 2 * m + 2))
        top, bottom, last = value + odd * top, 1.0 + odd * bottom, value
        scale = 1.0 / (bottom + even)
        top, bottom, value = top * scale, bottom * scale, (top + even * value) * scale
        if abs(value - last) <= 1e-15 * abs(value):
            break
    return value


def incomplete_beta(library: Callable) -> Callable:
    """A function of a, b, x and log B(a, b), which leaves unusual arguments to `library`."""

    def evaluate(a: float, b: float, x: float, log_beta: float) -> float:
        if not (_LEAST_SHAPE < a < _MOST_SHAPE and _LEAST_SHAPE < b < _MOST_SHAPE and 0 < x < 1):
            return library(a, b, x)
        front = exp(a * log(x) + b * log1p(-x) - log_beta)
        if x * (a + b + 2) < a + 1:
            return front * _fraction(a, b, x) / a
        return 1.0 - front * _fraction(b, a, 1.0 - x) / b

    return loop(evaluate, may_allocate=True)
