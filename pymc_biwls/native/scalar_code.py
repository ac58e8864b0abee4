"""Scalar PyTensor graphs as straight-line Numba code that vectorises inside a loop."""

import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.traversal import toposort

from pymc_biwls.compat import define, jit_scalar, ops
from pymc_biwls.native import vector_math
from pymc_biwls.native.incomplete_beta import incomplete_beta
from pymc_biwls.native.routine import loop

_INFIX = {ops.Add: "+", ops.Sub: "-", ops.Mul: "*", ops.TrueDiv: "/", ops.AND: "&", ops.OR: "|"}
_INFIX |= {ops.LT: "<", ops.LE: "<=", ops.GT: ">", ops.GE: ">=", ops.EQ: "==", ops.NEQ: "!="}
_ON_TRUTHS = {ops.Add: ops.OR, ops.Maximum: ops.OR, ops.Mul: ops.AND, ops.Minimum: ops.AND}

# Each operation as a series of expressions in its arguments {0}, {1}, ... and in the results of
# the earlier expressions, which follow them. Equal expressions are computed once, so that a
# softplus and a sigmoid of one number share their exponential.
_DECAY = ("abs({0})", "exp_negative(-{1})")
_LOG_BETA = ("gammaln({0})", "gammaln({1})", "gammaln({0} + {1})")
_RECIPES: dict[type, tuple[str, ...]] = {
    ops.Neg: ("-{0}",),
    ops.Abs: ("abs({0})",),
    ops.Sqr: ("{0} * {0}",),
    ops.Sqrt: ("math.sqrt({0})",),
    ops.Reciprocal: ("1.0 / {0}",),
    ops.Identity: ("{0}",),
    ops.Second: ("{1}",),
    ops.IsNan: ("{0} != {0}",),
    ops.IsInf: ("abs({0}) == inf",),
    ops.Sign: ("select({0} > 0.0, 1.0, select({0} < 0.0, -1.0, 1.0 * {0}))",),
    ops.Clip: ("select({0} < {1}, {1}, select({0} > {2}, {2}, {0}))",),
    ops.Maximum: ("select(({0} < {1}) | ({1} != {1}), {1}, {0})",),
    ops.Minimum: ("select(({0} > {1}) | ({1} != {1}), {1}, {0})",),
    ops.Exp: ("exp({0})",),
    ops.Expm1: ("expm1({0})",),
    ops.Log: ("log({0})",),
    ops.Log1p: ("log1p({0})",),
    ops.Pow: (
        "abs({0})",
        "log({2})",
        "select({1} == 0.0, 1.0, exp({1} * {3}))",
        "0.5 * {1} - np.floor(0.5 * {1})",
        "select(({0} >= 0.0) | ({5} == 0.0), {4}, select({5} == 0.5, -{4}, nan))",
    ),
    ops.Log1mexp: ("select({0} < -0.7, log1p(-exp({0})), log(-expm1({0})))",),
    ops.GammaLn: ("gammaln({0})",),
    ops.Psi: ("digamma({0})",),
    ops.Softplus: (*_DECAY, "log1p_unit({2})", "select({0} > 0.0, {0}, 0.0) + {3}"),
    ops.Sigmoid: (*_DECAY, "1.0 / (1.0 + {2})", "select({0} < 0.0, {2} * {3}, {3})"),
    ops.Erf: ("erf({0})",),
    ops.Erfcx: (
        "abs({0})",
        "erfcx_positive({1})",
        "select({0} < 0.0, 2.0 * exp({1} * {1}) - {2}, {2})",
    ),
    ops.Erfc: (
        "abs({0})",
        "erfcx_positive({1})",
        "exp_negative(-{1} * {1}) * {2}",
        "select({0} < 0.0, 2.0 - {3}, {3})",
    ),
}


class ScalarCode:
    """The statements that compute `outputs`, split by whether they change within the loop.

    `inputs` gives each input's source expression, and `fixed` those that the loop leaves alone.
    """

    def __init__(
        self,
        inputs: Mapping[Variable, str],
        outputs: Sequence[Variable],
        fixed: Iterable[Variable] = (),
    ) -> None:
        self.before_loop: list[str] = []
        self.in_loop: list[str] = []
        self.names: dict[str, Any] = {**vars(vector_math), "inf": math.inf, "nan": math.nan}
        self._assigned: dict[str, str] = {}
        self._varying: set[str] = set()
        fixed = set(fixed)
        self._symbols = {
            variable: self._assign(source, varies=variable not in fixed)
            for variable, source in inputs.items()
        }
        for node in toposort(outputs, blockers=list(inputs)):
            self._symbols[node.out] = self._translate(node)
        self.results = [self._symbol(output) for output in outputs]

    def _assign(self, expression: str, varies: bool) -> str:
        if expression not in self._assigned:
            symbol = self._assigned[expression] = f"t{len(self._assigned)}"
            (self.in_loop if varies else self.before_loop).append(f"{symbol} = {expression}")
            if varies:
                self._varying.add(symbol)
        return self._assigned[expression]

    def _symbol(self, variable: Variable) -> str:
        if isinstance(variable, Constant):
            value = variable.data.item()
            return f"({value if variable.dtype == 'bool' else float(value)!r})"
        return self._symbols[variable]

    def _translate(self, node: Apply) -> str:
        symbols = [self._symbol(variable) for variable in node.inputs]
        for expression in self._recipe(node):
            if expression == "abs({0})" and _is_negation(node.inputs[0]):
                expression = f"abs({self._symbol(node.inputs[0].owner.inputs[0])})"
            expression = expression.format(*symbols)
            varies = not self._varying.isdisjoint(re.findall(r"\bt\d+", expression))
            symbols.append(self._assign(expression, varies))
        return symbols[-1]

    def _recipe(self, node: Apply) -> tuple[str, ...]:
        operation = type(node.op.scalar_op)
        slots = [f"{{{position}}}" for position in range(len(node.inputs))]
        is_boolean = node.out.dtype == "bool"
        if is_boolean and operation in _ON_TRUTHS:
            operation = _ON_TRUTHS[operation]
        if operation in _INFIX:
            return (f" {_INFIX[operation]} ".join(slots),)
        if operation is ops.Switch:
            return ("select({0} != 0, {1}, {2})" + (" != 0" if is_boolean else ""),)
        if operation is ops.Cast:
            if node.inputs[0].dtype.startswith("float") and "int" in node.out.dtype:
                return ("np.trunc({0})",)
            return ("{0} != 0" if is_boolean else "1.0 * {0}",)
        if operation is ops.Pow and isinstance(node.inputs[1], Constant):
            exponent = float(node.inputs[1].data)
            if exponent.is_integer() and 0 < exponent < 9:
                return (" * ".join(["{0}"] * int(exponent)),)
        if operation in _RECIPES:
            return _RECIPES[operation]
        function = f"{operation.__name__}_{len(self.names)}"
        self.names[function] = jit_scalar(node)
        if operation is ops.BetaInc and all(x.dtype == "float64" for x in node.inputs):
            self.names[function] = incomplete_beta(self.names[function])
            return (*_LOG_BETA, function + "({0}, {1}, {2}, {3} + {4} - {5})")
        typed = (f"np.{x.dtype}({slot})" for x, slot in zip(node.inputs, slots, strict=True))
        return (f"{function}({', '.join(typed).replace('np.bool(', 'np.bool_(')})",)


def _is_negation(variable: Variable) -> bool:
    return variable.owner is not None and variable.owner.op == pt.neg


def jit_formula(formula: Callable) -> Callable:
    """Compile a function of scalar graph variables into one of numbers, inlined where called."""
    parameters = formula.__code__.co_varnames[: formula.__code__.co_argcount]
    inputs = {pt.dscalar(name): name for name in parameters}
    outputs = formula(*inputs)
    code = ScalarCode(inputs, outputs if isinstance(outputs, tuple) else [outputs], fixed=inputs)
    lines = [f"def formula({', '.join(parameters)}):", *code.before_loop]
    source = "\n    ".join([*lines, f"return {', '.join(code.results)}"])
    return loop(define(source, "formula", code.names))
