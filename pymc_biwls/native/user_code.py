"""A user's own PyTensor graph, or its gradient, as a routine.

Data and prior parameters become arguments, and the cache key is taken before differentiation and
rewriting, so a refit neither compiles nor rewrites.
"""

import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import cloudpickle
import numba
import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.op import HasInnerGraph, Op
from pytensor.graph.replace import clone_replace
from pytensor.graph.traversal import toposort

from pymc_biwls.compat import define, jit_graph, ops, ready_for_gradient
from pymc_biwls.evaluation import evaluate, stabilised
from pymc_biwls.native.elementwise import NotElementwise, element_loop, is_long, one_element
from pymc_biwls.native.routine import Routine, source_digest
from pymc_biwls.native.rowwise import one_row, row_count, row_loop, row_width
from pymc_biwls.native.unrolled import is_small, unrolled

# Stabilising rewrites match on these numbers, so they stay in the graph.
_LITERALS = (0.0, 0.5, 1.0, 2.0, np.inf)
_LONGEST_SHAPE = 4


class UserCode:
    """A float64 vector or scalar as a function of `sampled` and `given` variables."""

    def __init__(
        self, output: Variable, sampled: Mapping[str, Variable], given: Mapping[str, Variable]
    ) -> None:
        variables = [*sampled.values(), *given.values()]
        replacements = {variable: variable.type() for variable in variables}
        self.inputs = list(replacements.values())
        self._sampled = len(sampled)
        self.data: list[np.ndarray] = []
        fixed = _fixed_parts(output, variables)
        values = evaluate([*fixed])
        # Where code may be written out number by number, it depends on the shapes and the indices.
        is_little = all(map(is_small, [*(x.type.shape for x in variables), *map(np.shape, values)]))
        for (variable, is_index), value in zip(fixed.items(), values, strict=True):
            if not isinstance(variable.type, pt.TensorType):
                replacements[variable] = variable.type.make_constant(value)
            elif _is_literal(np.asarray(value)) or (is_little and is_index):
                replacements[variable] = variable.type.make_constant(np.asarray(value))
            else:
                is_sized = is_little and 1 not in np.shape(value)  # a known 1 would broadcast
                shape = np.shape(value) if is_sized else variable.type.shape
                replacements[variable] = variable.type.clone(shape=shape)()
                self.inputs.append(replacements[variable])
                self.data.append(np.asarray(value, order="C"))
        self.output = clone_replace(output, replacements)
        self.key = graph_key(self.inputs, [self.output]) + f"{len(sampled)}{source_digest()}"

    def bind_value(self, arguments: Sequence[np.ndarray], result: np.ndarray) -> Routine:
        """A routine that adds the output to `result`."""
        build = partial(self._compile, has_value=True)
        return Routine("value", self.key, build, [*arguments, *self.data, result])

    def bind_gradient(
        self, arguments: Sequence[np.ndarray], gradients: Sequence[np.ndarray], total: np.ndarray
    ) -> Routine:
        """A routine that adds a scalar output to `total` and its gradient to `gradients`."""
        build = partial(self._compile, has_value=True, has_gradient=True)
        return Routine("gradient", self.key, build, [*arguments, *self.data, total, *gradients])

    def bind_pullback(
        self, arguments: Sequence[np.ndarray], adjoint: np.ndarray, gradients: Sequence[np.ndarray]
    ) -> Routine:
        """A routine that adds `adjoint` times the output's Jacobian to `gradients`."""
        build = partial(self._compile, has_value=False, has_gradient=True)
        return Routine("pullback", self.key, build, [*arguments, *self.data, adjoint, *gradients])

    def _compile(self, has_value: bool, has_gradient: bool = False) -> Callable:
        """Without the value, the gradient is that of the output times one more input."""

        def derived(
            inputs: list[Variable], output: Variable, weights: Variable
        ) -> tuple[list, list]:
            cost = output = ready_for_gradient(output)
            if not has_value:
                cost = pt.dot(weights, output.ravel()) if weights.ndim else weights * output
            sampled = inputs[: self._sampled * has_gradient]
            slopes = pytensor.grad(cost, sampled, disconnected_inputs="ignore") if sampled else []
            # A NaN would wall off a region whose density is fine.
            slopes = [pt.switch(pt.isnan(slope), 0, slope) for slope in slopes]
            return (inputs, [output, *slopes]) if has_value else ([*inputs, weights], slopes)

        with suppress(NotElementwise):
            inputs, outputs = derived(*one_element(self.inputs, self.output), pt.dscalar())
            *flags, own = map(is_long, [*self.inputs, self.output])
            results = zip(
                stabilised(outputs, "specialize"), [own] * has_value + flags, strict=False
            )
            return element_loop(dict(zip(inputs, [*flags, own], strict=False)), list(results))
        graph = derived(self.inputs, self.output, _weights_for(self.output))
        with suppress(NotElementwise):
            return unrolled(*graph)
        with suppress(NotElementwise):
            inputs, output = one_row(self.inputs, self.output, rows := row_count(self.inputs))
            row = unrolled(*derived(inputs, output, _weights_for(output)))
            arrays = *self.inputs, self.output, *self.inputs[: self._sampled * has_gradient]
            return row_loop(row, rows, [row_width(x, rows) for x in arrays])
        return _by_pytensor(*graph)


def _weights_for(output: Variable) -> Variable:
    shape = output.type.shape
    return pt.vector(dtype="float64", shape=(None if None in shape else math.prod(shape),))


def _by_pytensor(variables: list[Variable], outputs: list[Variable]) -> Callable:
    """A function of the variables' arrays that adds to the outputs'."""
    inputs = [f"input{i}" for i in range(len(variables))]
    results = [f"result{i}" for i in range(len(outputs))]
    # The sampler holds every coordinate in float64, whatever the model's own precision.
    arguments = [
        f"{name}.astype(np.float32)" if variable.dtype == "float32" else name
        for name, variable in zip(inputs, variables, strict=True)
    ]
    # An error cannot cross a C call. As NaN it rejects the proposal, where it would be lost.
    lines = [f"def run({', '.join(inputs + results)}):", "try:"]
    lines += [f"    outputs = function({', '.join(arguments)})"]
    lines += ["except Exception:", *(f"    {name}[:] = np.nan" for name in results), "    return"]
    lines += [f"add({name}, np.asarray(outputs[{i}]))" for i, name in enumerate(results)]
    names = {"function": jit_graph(variables, outputs, False), "add": _add, "np": np}
    return numba.njit(define("\n    ".join(lines), "run", names), no_cpython_wrapper=True)


@numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True)
def _add(flat: np.ndarray, values: np.ndarray) -> None:
    if values.size != len(flat):  # a shape that depends on a value: never write past the slice
        flat[:] = np.nan
        return
    for position, value in enumerate(values.ravel()):
        flat[position] += value


def _fixed_parts(output: Variable, variables: Sequence[Variable]) -> dict[Variable, bool]:
    """The largest parts of the graph that are free of `variables`, and if each is an index."""
    varying = set(variables)
    fixed: dict[Variable, bool] = {}
    for node in toposort([output], blockers=variables):
        if not varying.isdisjoint(node.inputs):
            varying.update(node.outputs)
            is_indexing = type(node.op) in ops.GATHERS | ops.UPDATES
            for x in (x for x in node.inputs if x not in varying):
                fixed[x] = fixed.get(x) or (is_indexing and "float" not in getattr(x, "dtype", ""))
    return fixed


def _is_literal(value: np.ndarray) -> bool:
    if value.dtype.kind == "f":
        return value.size == 1 and abs(value.item()) in _LITERALS
    return value.size <= _LONGEST_SHAPE


def graph_key(inputs: Sequence[Variable], outputs: Sequence[Variable]) -> str:
    """A hash that two graphs share only if they compute the same function."""
    digest = hashlib.sha256(str([variable.type for variable in inputs]).encode())
    numbers = {variable: number for number, variable in enumerate(inputs)}

    def describe(variable: Variable) -> bytes:
        if not isinstance(variable, Constant):
            return f"#{numbers[variable]}".encode()
        data = variable.data
        content = data.tobytes() if isinstance(data, np.ndarray) else cloudpickle.dumps(data)
        return f"{variable.type} {np.shape(data)}".encode() + content

    for node in toposort(outputs, blockers=inputs):
        digest.update(_describe_op(node.op).encode() + b",".join(map(describe, node.inputs)))
        for variable in node.outputs:
            numbers[variable] = len(numbers)
    digest.update(b",".join(map(describe, outputs)))
    return digest.hexdigest()


def _describe_op(op: Any) -> str:
    if not isinstance(op, Op):
        return repr(op)
    kind = type(op)
    if not kind.__module__.startswith(("pytensor.", "pymc.")) or kind is ops.FromFunctionOp:
        return cloudpickle.dumps(op).hex()
    parts = [_describe_op(getattr(op, name)) for name in getattr(op, "__props__", ())]
    if isinstance(op, HasInnerGraph):
        parts += [graph_key(op.inner_inputs, op.inner_outputs), repr(getattr(op, "info", ""))]
    return f"{kind.__name__} {op} {parts}"
