"""Exact algebra on scalar graphs, enough to show that a link undoes an inverse link.

No set of probes proves that two functions are equal, so nothing here is evaluated at a point. Each
expression is kept as a coefficient times powers of *symbols*, which are inputs, exponentials, logs,
error functions and sums. Equal symbols are one object, so they cancel. What the rules cannot show
raises `Unproved`, which costs speed and never accuracy.
"""

import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import reduce
from itertools import product as combinations
from typing import NamedTuple

import numpy as np
from pytensor.graph.basic import Constant, Variable

from pymc_biwls.compat import ops
from pymc_biwls.evaluation import operation, pending_nodes

_MOST_TERMS = 64  # links have a handful; more means a graph that is no link
_UNIT = np.array(1.0)


class Unproved(Exception):
    """The rules do not cover this expression."""


@dataclass(frozen=True, eq=False)
class Symbol:
    number: int
    kind: str
    parts: tuple[Expression, ...]
    """The terms of a sum, or the argument of a function."""
    low: np.ndarray
    high: np.ndarray
    """The symbol lies strictly between these, unless they are equal."""

    @property
    def is_positive(self) -> bool:
        return bool(np.all(self.low >= 0))


class Expression(NamedTuple):
    coefficient: np.ndarray
    """One number, or one for each row."""
    powers: Mapping[Symbol, float]

    @property
    def monomial(self) -> tuple:
        return tuple(sorted((symbol.number, power) for symbol, power in self.powers.items()))

    @property
    def key(self) -> tuple:
        return self.monomial, (self.coefficient + 0.0).tobytes()

    def only(self, kind: str) -> Symbol | None:
        """The symbol of this kind of which the expression is a multiple, if there is one."""
        symbols = [x for x, power in self.powers.items() if x.kind == kind and power == 1]
        return symbols[0] if len(symbols) == len(self.powers) == 1 else None

    def bounds(self) -> tuple[np.ndarray, np.ndarray]:
        low = high = self.coefficient
        for symbol, power in self.powers.items():
            ends = [symbol.low, symbol.high]
            if power != 1:
                ends = [abs(x) ** power for x in ends] if symbol.is_positive else _EVERYWHERE
            corners = [np.where((x == 0) | (y == 0), 0, x * y) for x in (low, high) for y in ends]
            low, high = reduce(np.minimum, corners), reduce(np.maximum, corners)
        return low, high


_EVERYWHERE = [np.array(-np.inf), np.array(np.inf)]


def number(value: np.ndarray | float) -> Expression:
    value = np.asarray(value, dtype=float)
    return Expression(value.flat[0] if value.size and np.all(value == value.flat[0]) else value, {})


def times(*factors: Expression) -> Expression:
    powers: dict[Symbol, float] = {}
    for factor in factors:
        for symbol, power in factor.powers.items():
            powers[symbol] = powers.get(symbol, 0) + power
    coefficient = reduce(np.multiply, (factor.coefficient for factor in factors), _UNIT)
    kept = {symbol: power for symbol, power in powers.items() if power and coefficient.any()}
    return Expression(number(coefficient).coefficient, kept)


def scaled(x: Expression, factor: float) -> Expression:
    return times(x, number(factor))


def raised(x: Expression, exponent: float) -> Expression:
    if exponent != round(exponent):
        _require_positive(x)
    powers = {symbol: power * exponent for symbol, power in x.powers.items()}
    return times(Expression(x.coefficient**exponent, powers))


def _require_positive(x: Expression) -> Expression:
    if not (np.all(x.coefficient >= 0) and all(symbol.is_positive for symbol in x.powers)):
        raise Unproved
    return x


def terms_of(x: Expression) -> list[Expression]:
    """`x` with the sums in its numerator multiplied out."""
    sums = {
        symbol: int(power)
        for symbol, power in x.powers.items()
        if symbol.kind == "sum" and power > 0 and power == round(power)
    }
    if sum(power * math.log(len(s.parts)) for s, power in sums.items()) > math.log(_MOST_TERMS):
        raise Unproved
    rest = Expression(x.coefficient, {s: power for s, power in x.powers.items() if s not in sums})
    choices = [symbol.parts for symbol, power in sums.items() for _ in range(power)]
    return [times(rest, *chosen) for chosen in combinations(*choices)]


def _common_factor(terms: list[Expression]) -> Expression:
    symbols = {symbol for term in terms for symbol in term.powers}
    least = {symbol: min(term.powers.get(symbol, 0) for term in terms) for symbol in symbols}
    return times(Expression(_UNIT, least))


class Algebra:
    """Translates scalar graphs whose inputs are `unknowns` and the keys of `data`."""

    def __init__(self, unknowns: Iterable[Variable], data: Mapping[Variable, np.ndarray]) -> None:
        self._symbols: dict[tuple, Symbol] = {}
        self._unknowns = {x: self._symbol(f"input {k}") for k, x in enumerate(unknowns)}
        self._known = self._unknowns | {x: number(column) for x, column in data.items()}
        one = number(1)
        self._rules: dict[type, Callable[..., Expression]] = {
            ops.Add: self.add,
            ops.Sub: self.subtract,
            ops.Neg: lambda x: scaled(x, -1),
            ops.Mul: times,
            ops.TrueDiv: lambda x, y: times(x, raised(y, -1)),
            ops.Reciprocal: lambda x: raised(x, -1),
            ops.Sqr: lambda x: raised(x, 2),
            ops.Sqrt: lambda x: raised(x, 0.5),
            ops.Pow: self._power,
            ops.Abs: _require_positive,
            ops.Sign: lambda x: number(np.sign(_require_positive(x).coefficient)),
            ops.Second: lambda _, x: x,
            ops.Exp: self.exp,
            ops.Exp2: lambda x: self.exp(scaled(x, math.log(2))),
            ops.Expm1: lambda x: self.subtract(self.exp(x), one),
            ops.Log: self.log,
            ops.Log2: lambda x: scaled(self.log(x), 1 / math.log(2)),
            ops.Log10: lambda x: scaled(self.log(x), 1 / math.log(10)),
            ops.Log1p: lambda x: self.log(self.add(one, x)),
            ops.Log1mexp: lambda x: self.log(self.subtract(one, self.exp(x))),
            ops.Softplus: lambda x: self.log(self.add(one, self.exp(x))),
            ops.Sigmoid: self._sigmoid,
            ops.Tanh: lambda x: self.subtract(scaled(self._sigmoid(scaled(x, 2)), 2), one),
            ops.Erf: self._erf,
            ops.Erfc: lambda x: self.subtract(one, self._erf(x)),
            ops.Erfinv: self._erfinv,
            ops.Erfcinv: lambda x: self._erfinv(self.subtract(one, x)),
            ops.EQ: self._equals,
            ops.Switch: self._switch,
        }

    def affine(self, output: Variable) -> tuple[np.ndarray, dict[Variable, np.ndarray]]:
        """The offset of `output` and its slope in each unknown that it depends on."""
        unknowns = {x.monomial: variable for variable, x in self._unknowns.items()}
        offset, slopes = np.zeros(()), {}
        with np.errstate(all="ignore"):
            for term in terms_of(self._translate(output)):
                if not term.powers:
                    offset = offset + term.coefficient
                elif term.monomial in unknowns and np.isfinite(term.coefficient).all():
                    slopes[unknowns[term.monomial]] = term.coefficient
                else:
                    raise Unproved
        # A zero exposure makes the offset minus infinity, which families allow for.
        if not np.all(offset < np.inf):
            raise Unproved
        return offset, slopes

    def _translate(self, output: Variable) -> Expression:
        def known(x: Variable) -> Expression:
            return number(x.data) if isinstance(x, Constant) else self._known[x]

        for node in pending_nodes([output], self._known):
            kind, operands = operation(node.outputs[0]), map(known, node.inputs)
            if kind is ops.Cast and node.out.dtype.startswith("float"):
                self._known[node.out] = next(operands)
            elif kind in self._rules:
                self._known[node.out] = self._rules[kind](*operands)
            else:
                raise Unproved
        return known(output)

    def _symbol(
        self, kind: str, *parts: Expression, bounds: Iterable[np.ndarray] = _EVERYWHERE
    ) -> Expression:
        key = kind, *(part.key for part in parts)
        symbol = self._symbols.setdefault(key, Symbol(len(self._symbols), kind, parts, *bounds))
        return Expression(_UNIT, {symbol: 1})

    def add(self, *summands: Expression) -> Expression:
        common = _common_factor([x for x in summands if x.coefficient.any()])
        collected: dict[tuple, Expression] = {}
        for summand in summands:
            for term in terms_of(times(summand, raised(common, -1))):
                so_far = collected.get(term.monomial, number(0)).coefficient
                collected[term.monomial] = term._replace(coefficient=so_far + term.coefficient)
        terms = [term for term in collected.values() if term.coefficient.any()]
        if len(terms) < 2:
            return times(common, *terms or [number(0)])
        inner = _common_factor(terms)
        terms = sorted((times(x, raised(inner, -1)) for x in terms), key=lambda x: x.monomial)
        # Multiples of one sum share its symbol, whose sign is positive where it can be.
        lead = float(terms[0].coefficient) if terms[0].coefficient.ndim == 0 else 1.0
        if np.all(sum(scaled(x, np.sign(lead)).bounds()[1] for x in terms) <= 0):
            lead = -lead
        terms = [x._replace(coefficient=x.coefficient / lead) for x in terms]
        bounds = (np.asarray(sum(ends)) for ends in zip(*(x.bounds() for x in terms), strict=True))
        return times(common, inner, number(lead), self._symbol("sum", *terms, bounds=bounds))

    def subtract(self, x: Expression, y: Expression) -> Expression:
        return self.add(x, scaled(y, -1))

    def exp(self, x: Expression) -> Expression:
        factors = []
        for term in terms_of(x):
            exponent, base = 1.0, term
            if term.coefficient.ndim == 0:
                exponent, base = float(term.coefficient), term._replace(coefficient=_UNIT)
            if not term.powers and np.all(
                (abs(term.coefficient) < 300) | (term.coefficient < -1e300)
            ):
                factors.append(number(np.exp(term.coefficient)))
            elif not math.isfinite(exponent):
                raise Unproved
            elif (log := base.only("log")) and base.coefficient.ndim == 0:
                factors.append(raised(log.parts[0], exponent))
            else:
                symbol = self._symbol("exp", base, bounds=map(np.exp, base.bounds()))
                factors.append(raised(symbol, exponent))
        return times(*factors)

    def log(self, x: Expression) -> Expression:
        terms = [number(np.log(_require_positive(x).coefficient))]
        for symbol, power in x.powers.items():
            if symbol.kind == "exp":
                terms.append(scaled(symbol.parts[0], power))
            else:
                base = Expression(_UNIT, {symbol: 1})
                bounds = map(np.log, base.bounds())
                terms.append(scaled(self._symbol("log", base, bounds=bounds), power))
        return self.add(*terms)

    def _power(self, base: Expression, exponent: Expression) -> Expression:
        if exponent.powers or exponent.coefficient.ndim or not np.isfinite(exponent.coefficient):
            return self.exp(times(exponent, self.log(base)))
        return raised(base, float(exponent.coefficient))

    def _sigmoid(self, x: Expression) -> Expression:
        return raised(self.add(number(1), self.exp(scaled(x, -1))), -1)

    def _erf(self, x: Expression) -> Expression:
        sign = -1 if np.all(x.coefficient < 0) else 1
        return scaled(self._symbol("erf", scaled(x, sign), bounds=np.array([-1.0, 1.0])), sign)

    def _erfinv(self, x: Expression) -> Expression:
        if not (symbol := x.only("erf")) or np.any(abs(x.coefficient) != 1):
            raise Unproved
        return times(symbol.parts[0], number(x.coefficient))

    def _equals(self, x: Expression, y: Expression) -> Expression:
        """False where it can be shown, as in Bambi's guards against rounding to 0 or 1."""
        difference = self.subtract(x, y)
        if not difference.coefficient.all() or not all(
            symbol.is_positive and np.all(symbol.high > 0) for symbol in difference.powers
        ):
            raise Unproved
        return number(0)

    def _switch(self, condition: Expression, x: Expression, y: Expression) -> Expression:
        if condition.powers or condition.coefficient.ndim:
            raise Unproved
        return x if condition.coefficient else y
