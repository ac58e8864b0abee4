"""Elementary and special functions without branches or library calls, so that loops vectorise.

All are accurate to about 1e-14 or better. Results of `exp` below the smallest normal number are
zero, and `gammaln` and `digamma` are for positive arguments.
"""

import math
from collections.abc import Callable, Iterable
from typing import Any

import numba
import numpy as np
import scipy.special
from numba.extending import intrinsic

from pymc_biwls.native.routine import loop, summing

VECTORS = 16
"""Numbers that a loop takes at a time, leaving any rest to a slow one."""

Span = tuple[int, int]

_LOG2_HIGH = 0.6931471803691238  # its trailing zero bits make `k * _LOG2_HIGH` exact
_LOG2_LOW = 1.9082149292705877e-10
_LOG2 = math.log(2)
_ROUNDER = 1.5 * 2.0**52  # adding this leaves the nearest integer in the low bits
_SQRT_HALF_BITS = 0x3FE6A09E667F3BCD
_STIRLING_FROM = 8.0


@intrinsic
def select(typing_context: Any, condition: Any, if_true: Any, if_false: Any) -> tuple:
    """`if_true if condition else if_false`, as one instruction."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.select(*arguments)

    return numba.float64(numba.boolean, numba.float64, numba.float64), generate


def _reinterpreter(source: Any, target: Any) -> Callable:
    @intrinsic
    def reinterpret(typing_context: Any, value: Any) -> tuple:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return builder.bitcast(arguments[0], context.get_value_type(target))

        return target(source), generate

    return reinterpret


def _polynomial(coefficients: Iterable[Any]) -> Callable:
    """A polynomial, lowest power first, summed in pairs so that its terms run in parallel."""

    @intrinsic
    def evaluate(typing_context: Any, x: Any) -> tuple:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            power = arguments[0]
            terms = [power.type(float(coefficient)) for coefficient in coefficients]
            while len(terms) > 1:
                pairs = [
                    builder.fadd(low, builder.fmul(high, power, flags=fuse), flags=fuse)
                    for low, high in zip(terms[::2], terms[1::2], strict=False)
                ]
                terms, power = pairs + terms[2 * len(pairs) :], builder.fmul(power, power)
            return terms[0]

        fuse = ("contract",)
        return numba.float64(numba.float64), generate

    return evaluate


def _fit(function: Callable, degree: int, low: float, high: float) -> Callable:
    """The polynomial that interpolates `function` at Chebyshev points of an interval."""
    series = np.polynomial.Chebyshev.interpolate(function, degree, domain=(low, high))
    return _polynomial(series.convert(kind=np.polynomial.Polynomial).coef)


def _scaled_erfcx(t: np.ndarray) -> np.ndarray:
    x = 4 * (1 + t) / (1 - t)
    return scipy.special.erfcx(x) * (x + 4)


_BERNOULLI = list(enumerate(scipy.special.bernoulli(14)))[2::2]
_bits = _reinterpreter(numba.float64, numba.int64)
_float = _reinterpreter(numba.int64, numba.float64)
_expm1_over_x = _polynomial([1 / math.factorial(k + 1) for k in range(12)])
_twice_atanh_over_x = _polynomial([2 / (2 * k + 1) for k in range(10)])
_erf_over_x = _polynomial(
    [2 / math.sqrt(math.pi) * (-1) ** k / (math.factorial(k) * (2 * k + 1)) for k in range(12)]
)
_erfcx_series = _fit(_scaled_erfcx, 21, -1, 1)
_gammaln_series = _polynomial([number / (k * (k - 1)) for k, number in _BERNOULLI])
_digamma_series = _polynomial([number / k for k, number in _BERNOULLI])
_rising = np.polynomial.Polynomial.fromroots(-np.arange(_STIRLING_FROM))
_rising_product = _polynomial(_rising.coef)
_rising_slope = _polynomial(_rising.deriv().coef)


@summing
def dot(x: np.ndarray, y: np.ndarray) -> float:
    total = 0.0
    for i in range(len(x)):
        total += x[i] * y[i]
    return total


@loop
def add(x: np.ndarray, multiple: float, y: np.ndarray) -> None:
    for i in range(len(x)):
        x[i] += multiple * y[i]


@loop
def clear(x: np.ndarray) -> None:
    for i in range(len(x)):
        x[i] = 0.0


@summing
def sum_of_logs(x: np.ndarray) -> float:
    total = 0.0
    for i in range(len(x)):
        total += log(x[i])
    return total


# Four rows at a time: one row would spend its time on loading and storing the other operand.


@summing
def add_multiples(
    matrix: np.ndarray, rows: Span, columns: Span, x: np.ndarray, result: np.ndarray
) -> None:
    """`result[columns] += x[rows] @ matrix[rows, columns]`"""
    (j, stop), first, last = rows, np.uint64(columns[0]), np.uint64(columns[1])
    while j + 4 <= stop:
        m0, m1, m2, m3 = matrix[j], matrix[j + 1], matrix[j + 2], matrix[j + 3]
        x0, x1, x2, x3 = x[j], x[j + 1], x[j + 2], x[j + 3]
        for i in range(first, last):
            result[i] += x0 * m0[i] + x1 * m1[i] + x2 * m2[i] + x3 * m3[i]
        j += 4
    while j < stop:
        m0, x0 = matrix[j], x[j]
        for i in range(first, last):
            result[i] += x0 * m0[i]
        j += 1


@summing
def add_dots(
    matrix: np.ndarray, rows: Span, columns: Span, x: np.ndarray, result: np.ndarray
) -> None:
    """`result[rows] += matrix[rows, columns] @ x[columns]`"""
    (j, stop), first, last = rows, np.uint64(columns[0]), np.uint64(columns[1])
    while j + 4 <= stop:
        m0, m1, m2, m3 = matrix[j], matrix[j + 1], matrix[j + 2], matrix[j + 3]
        s0 = s1 = s2 = s3 = 0.0
        for i in range(first, last):
            s0 += m0[i] * x[i]
            s1 += m1[i] * x[i]
            s2 += m2[i] * x[i]
            s3 += m3[i] * x[i]
        result[j] += s0
        result[j + 1] += s1
        result[j + 2] += s2
        result[j + 3] += s3
        j += 4
    while j < stop:
        m0, s0 = matrix[j], 0.0
        for i in range(first, last):
            s0 += m0[i] * x[i]
        result[j] += s0
        j += 1


@loop
def exp_negative(x: float) -> float:
    """exp(x) for x <= 0, where it cannot overflow."""
    rounded = x * (1 / _LOG2) + _ROUNDER
    k = rounded - _ROUNDER
    r = x - k * _LOG2_HIGH - k * _LOG2_LOW
    power_of_two = _float((_bits(rounded) + 1023) << 52)
    return select(x < -708.0, 0.0, power_of_two + power_of_two * r * _expm1_over_x(r))


@loop
def exp(x: float) -> float:
    # The exponent field holds 2**1023 at most, so the last doubling is done apart.
    large = x > 709.0
    value = exp_negative(select(large, x - 1.0, x)) * select(large, math.e, 1.0)
    return select(x > 710.0, math.inf, value)


@loop
def expm1(x: float) -> float:
    return select(abs(x) < 0.34, x * _expm1_over_x(x), exp(x) - 1.0)


@loop
def log(x: float) -> float:
    subnormal = x < 1e-300
    bits = _bits(select(subnormal, x * 2.0**54, x))
    biased_exponent = (bits - _SQRT_HALF_BITS + (1023 << 52)) >> 52 & 0x7FF
    mantissa = _float(bits - ((biased_exponent - 1023) << 52))
    k = _float(_bits(_ROUNDER) + biased_exponent) - _ROUNDER - select(subnormal, 1077.0, 1023.0)
    s = (mantissa - 1.0) / (mantissa + 1.0)
    value = k * _LOG2 + s * _twice_atanh_over_x(s * s)
    return select(x > 0.0, select(x < math.inf, value, x), select(x == 0.0, -math.inf, math.nan))


@loop
def log1p(x: float) -> float:
    rounded = 1.0 + x
    lost = select((x > -1.0) & (x < 1.0), (x - (rounded - 1.0)) / rounded, 0.0)
    return log(rounded) + lost


@loop
def log1p_unit(x: float) -> float:
    """log(1 + x) for x in [0, 1]."""
    upper = x > 0.4142
    s = select(upper, x - 1.0, x) / (x + select(upper, 3.0, 2.0))
    return select(upper, _LOG2, 0.0) + s * _twice_atanh_over_x(s * s)


@loop
def erfcx_positive(x: float) -> float:
    """exp(x²) erfc(x) for x >= 0."""
    inverse = 1.0 / (x + 4.0)
    return inverse * _erfcx_series(1.0 - 8.0 * inverse)


@loop
def erf(x: float) -> float:
    far = 1.0 - exp_negative(-x * x) * erfcx_positive(abs(x))
    return select(abs(x) < 0.5, x * _erf_over_x(x * x), select(x < 0.0, -far, far))


@loop
def gammaln(x: float) -> float:
    small = x < _STIRLING_FROM
    z = select(small, x + _STIRLING_FROM, x)
    inverse = 1.0 / z
    stirling = (z - 0.5) * log(z) - z + inverse * _gammaln_series(inverse * inverse)
    return stirling + 0.9189385332046728 - log(select(small, _rising_product(x), 1.0))


@loop
def digamma(x: float) -> float:
    small = x < _STIRLING_FROM
    z = select(small, x + _STIRLING_FROM, x)
    inverse = 1.0 / z
    square = inverse * inverse
    series = log(z) - 0.5 * inverse - square * _digamma_series(square)
    return series - select(small, _rising_slope(x) / _rising_product(x), 0.0)
