"""A user's graph that treats all elements alike, as one loop that vectorises.

Most priors and scales are such graphs. PyTensor's own code for them calls a library for each `exp`
and `log`, allocates its results, and takes longer to compile.
"""

from collections.abc import Callable, Sequence
from functools import reduce

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.traversal import toposort
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.elemwise import Elemwise

from pymc_biwls.compat import define, ops
from pymc_biwls.evaluation import operation
from pymc_biwls.native.routine import loop
from pymc_biwls.native.scalar_code import ScalarCode


class NotElementwise(Exception):
    pass


def is_long(variable: Variable) -> bool:
    return not all(variable.broadcastable)


def one_element(inputs: Sequence[Variable], output: Variable) -> tuple[list[Variable], Variable]:
    """Scalar inputs, and the graph in them of an element of `output`, or of a term of its sum."""
    is_sum = operation(output) is ops.Sum and not output.ndim
    output = output.owner.inputs[0] if is_sum else output
    scalars = {x: pt.scalar(dtype=x.dtype) for x in inputs}
    met: set[Variable] = set()

    def scalar(x: Variable) -> Variable:
        if x not in scalars:
            scalars[x] = translated(x)
        met.add(x)
        return scalars[x]

    def translated(x: Variable) -> Variable:
        node, kind = x.owner, operation(x)
        if isinstance(x, Constant) and isinstance(x.type, pt.TensorType) and not is_long(x):
            return pt.constant(x.data.reshape(()), dtype=x.dtype)
        if kind is ops.DimShuffle and list(node.op.shuffle) == sorted(node.op.shuffle):
            return scalar(node.inputs[0])
        if kind is ops.Alloc:
            source = node.inputs[0]
            if source.broadcastable == x.broadcastable or not is_long(source):
                return scalar(source)
        if node and isinstance(node.op, Elemwise) and len(node.outputs) == 1:
            if all(y.broadcastable == x.broadcastable for y in filter(is_long, node.inputs)):
                return node.op(*map(scalar, node.inputs))
        elif node and isinstance(node.op, CheckAndRaise) and is_sum:
            return pt.switch(holds(node.inputs[1:]), scalar(node.inputs[0]), -np.inf)
        raise NotElementwise

    def holds(checks: Sequence[Variable]) -> Variable:
        """Whether single numbers pass their checks."""
        parts = []
        for x in checks:
            if operation(x) in (ops.ScalarFromTensor, ops.All, ops.MakeVector):
                parts.append(holds(x.owner.inputs))
            elif isinstance(x, Constant):
                parts.append(pt.constant(np.all(x.data)))
            elif isinstance(x.type, pt.TensorType) and not is_long(x):
                parts.append(scalar(x))
            else:
                raise NotElementwise
        return reduce(pt.and_, parts, pt.constant(True))

    element = scalar(output)
    long = set(filter(is_long, inputs))  # which alone can tell the loop its length
    if not long <= met or is_long(output) != bool(long):
        raise NotElementwise
    return [scalars[x] for x in inputs], element


def element_loop(
    inputs: dict[Variable, bool], outputs: Sequence[tuple[Variable, bool]]
) -> Callable:
    """A function of the inputs' arrays that adds to the outputs'. Each is flagged if it is long."""
    graphs = [graph for graph, _ in outputs]
    if not all(isinstance(node.op, Elemwise) for node in toposort(graphs)):
        raise NotElementwise
    sources = {x: f"flat{k}[{'i' if flag else 0}]" for k, (x, flag) in enumerate(inputs.items())}
    code = ScalarCode(sources, graphs, fixed=[x for x, flag in inputs.items() if not flag])
    before = [f"flat{k} = input{k}.ravel()" for k in range(len(inputs))] + code.before_loop
    body, after = code.in_loop, []
    for k, (symbol, (_, flag)) in enumerate(zip(code.results, outputs, strict=True)):
        if flag:
            body += [f"result{k}[i] += {symbol}"]
        else:
            before += [f"total{k} = 0.0"]
            body += [f"total{k} = plus(total{k}, {symbol})"]
            after += [f"result{k}[0] += total{k}"]
    count = next((f"len(flat{k})" for k, flag in enumerate(inputs.values()) if flag), 1)
    arrays = [f"input{k}" for k in range(len(inputs))] + [f"result{k}" for k in range(len(outputs))]
    lines = [f"def run({', '.join(arrays)}):", *before, f"for i in range({count}):"]
    source = "\n    ".join([*lines, *(f"    {statement}" for statement in body), *after])
    return loop(define(source, "run", code.names | {"plus": _plus}), may_allocate=True)


# Only this addition may be regrouped, so the graph's own arithmetic stays as it was stabilised.
_plus = loop(lambda total, term: total + term, reorder=True)
