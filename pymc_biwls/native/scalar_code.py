"""Scalar PyTensor graphs as straight-line Numba code that vectorises inside a loop."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.traversal import toposort

from pymc_biwls.native import vector_math
from pymc_biwls.native.internals import define, jit_scalar
from pymc_biwls.native.routine import inlined

_INFIX = {"Add": "+", "Sub": "-", "Mul": "*", "TrueDiv": "/", "AND": "&", "OR": "|"}
_INFIX |= {"LT": "<", "LE": "<=", "GT": ">", "GE": ">=", "EQ": "==", "NEQ": "!="}
_ON_TRUTHS = {"Add": "OR", "Maximum": "OR", "Mul": "AND", "Minimum": "AND"}

# Each operation as a series of expressions in its arguments {0}, {1}, ... and in the results of
# the earlier expressions, which follow them. Equal expressions are computed once, so that a
# softplus and a sigmoid of one number share their exponential.
_DECAY = ("abs({0})", "exp_negative(-{1})")
_RECIPES: dict[str, tuple[str, ...]] = {
    "Neg": ("-{0}",),
    "Abs": ("abs({0})",),
    "Sqr": ("{0} * {0}",),
    "Sqrt": ("math.sqrt({0})",),
    "Reciprocal": ("1.0 / {0}",),
    "Identity": ("{0}",),
    "Second": ("{1}",),
    "IsNan": ("{0} != {0}",),
    "IsInf": ("abs({0}) == inf",),
    "Sign": ("select({0} > 0.0, 1.0, select({0} < 0.0, -1.0, 1.0 * {0}))",),
    "Clip": ("select({0} < {1}, {1}, select({0} > {2}, {2}, {0}))",),
    "Maximum": ("select(({0} < {1}) | ({1} != {1}), {1}, {0})",),
    "Minimum": ("select(({0} > {1}) | ({1} != {1}), {1}, {0})",),
    "Exp": ("exp({0})",),
    "Expm1": ("expm1({0})",),
    "Log": ("log({0})",),
    "Log1p": ("log1p({0})",),
    "Pow": (
        "abs({0})",
        "log({2})",
        "select({1} == 0.0, 1.0, exp({1} * {3}))",
        "0.5 * {1} - np.floor(0.5 * {1})",
        "select(({0} >= 0.0) | ({5} == 0.0), {4}, select({5} == 0.5, -{4}, nan))",
    ),
    "Log1mexp": ("select({0} < -0.7, log1p(-exp({0})), log(-expm1({0})))",),
    "GammaLn": ("gammaln({0})",),
    "Psi": ("digamma({0})",),
    "Softplus": (*_DECAY, "log1p_unit({2})", "select({0} > 0.0, {0}, 0.0) + {3}"),
    "Sigmoid": (*_DECAY, "1.0 / (1.0 + {2})", "select({0} < 0.0, {2} * {3}, {3})"),
    "Erfcx": (
        "abs({0})",
        "erfcx_positive({1})",
        "select({0} < 0.0, 2.0 * exp({1} * {1}) - {2}, {2})",
    ),
    "Erfc": (
        "abs({0})",
        "erfcx_positive({1})",
        "exp_negative(-{1} * {1}) * {2}",
        "select({0} < 0.0, 2.0 - {3}, {3})",
    ),
}


class ScalarCode:
    """The statements that compute `outputs`, split by whether they change within the loop.

    Parameters
    ----------
    inputs
        The source expression of each input of the graph.
    fixed
        The inputs that are the same on every turn of the loop.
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
        varies = not self._varying.isdisjoint(symbols)
        for expression in self._recipe(node):
            if expression == "abs({0})" and _is_negation(node.inputs[0]):
                expression = f"abs({self._symbol(node.inputs[0].owner.inputs[0])})"
            symbols.append(self._assign(expression.format(*symbols), varies))
        return symbols[-1]

    def _recipe(self, node: Apply) -> tuple[str, ...]:
        operation = type(node.op.scalar_op).__name__
        slots = [f"{{{position}}}" for position in range(len(node.inputs))]
        is_boolean = node.out.dtype == "bool"
        if is_boolean and operation in _ON_TRUTHS:
            operation = _ON_TRUTHS[operation]
        if operation in _INFIX:
            return (f" {_INFIX[operation]} ".join(slots),)
        if operation == "Switch":
            return ("select({0} != 0, {1}, {2})" + (" != 0" if is_boolean else ""),)
        if operation == "Cast":
            if node.inputs[0].dtype.startswith("float") and "int" in node.out.dtype:
                return ("np.trunc({0})",)
            return ("{0} != 0" if is_boolean else "1.0 * {0}",)
        if operation == "Pow" and isinstance(node.inputs[1], Constant):
            exponent = float(node.inputs[1].data)
            if exponent.is_integer() and 0 < exponent < 9:
                return (" * ".join(["{0}"] * int(exponent)),)
        if operation in _RECIPES:
            return _RECIPES[operation]
        function = f"{operation}_{len(self.names)}"
        self.names[function] = jit_scalar(node)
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
    return inlined(define(source, "formula", code.names))
