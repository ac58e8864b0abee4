"""Evaluate graphs with PyTensor's Python linker, which needs no compiler."""

import threading
import zlib
from collections.abc import Callable, Container, Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np
import pytensor.tensor as pt
import scipy.sparse as sp
from pytensor.compile import SharedVariable
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.fg import FunctionGraph
from pytensor.graph.replace import vectorize_graph
from pytensor.graph.rewriting.utils import rewrite_graph
from pytensor.graph.traversal import ancestors, graph_inputs
from pytensor.link.basic import PerformLinker
from pytensor.raise_op import CheckAndRaise
from pytensor.sparse import SparseTensorType
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce, Elemwise

from pymc_biwls.compat import ops, stored_value, with_whole_updates

_VIEWS = ops.ViewOp, ops.SpecifyAssumptions
_CHECKED_AT_ONCE = 2**20  # elements of a strided array, which are copied

# The linker would loop over these in Python, at a hundred times NumPy's cost for each number.
_WHOLE_ARRAY_FORMS: dict[type, Callable[..., Variable]] = {
    ops.Softplus: lambda x: pt.maximum(x, 0) + pt.log1p(pt.exp(-abs(x))),
    ops.Log1mexp: lambda x: pt.switch(x < -0.7, pt.log1p(-pt.exp(x)), pt.log(-pt.expm1(x))),
    ops.Second: lambda first, second: pt.switch(
        np.array(False), first.astype(second.dtype), second
    ),
    ops.Clip: lambda x, low, high: pt.switch(x < low, low, pt.switch(x > high, high, x)),
}


def operation(variable: Variable) -> type:
    """The class of the operation that makes `variable`, inside any Elemwise or Blockwise."""
    op = variable.owner and variable.owner.op
    if isinstance(op, Elemwise):
        return type(op.scalar_op)
    return type(op.core_op if isinstance(op, Blockwise) else op)


def pending_nodes(outputs: Sequence[Variable], done: Container[Variable]) -> list[Apply]:
    """The nodes between `done` and `outputs`, inputs first, in time free of the size of `done`."""
    order: list[Apply] = []
    seen: set[Apply] = set()
    stack = [(x.owner, False) for x in reversed(outputs) if x.owner and x not in done]
    while stack:
        node, is_ready = stack.pop()
        if is_ready:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            stack += [(x.owner, False) for x in reversed(node.inputs) if x.owner and x not in done]
    return order


def flattened(
    outputs: Sequence[Variable],
    replaced: dict[Variable, Variable],
    rebuild: Callable[[Apply, list[Variable]], Sequence[Variable]],
) -> list[Variable]:
    """A copy of `outputs` with inner graphs written out, and each other node made by `rebuild`."""
    for node in pending_nodes(outputs, replaced):
        inputs = [replaced.get(x, x) for x in node.inputs]
        if isinstance(node.op, OpFromGraph):
            inner = dict(zip(node.op.inner_inputs, inputs, strict=True))
            results: Sequence[Variable] = flattened(node.op.inner_outputs, inner, rebuild)
        else:
            results = rebuild(node, inputs)
        replaced.update(zip(node.outputs, results, strict=True))
    return [replaced.get(output, output) for output in outputs]


def copied(node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
    return Apply(node.op, inputs, [output.type() for output in node.outputs]).outputs


def stabilised(outputs: Sequence[Variable], *more_stages: str) -> list[Variable]:
    """A copy of `outputs` after the rewrites by which a compiled function avoids overflow."""
    stages = "canonicalize", "stabilize", *more_stages
    graph = FunctionGraph(outputs=list(outputs), clone=True, copy_inputs=False)
    return rewrite_graph(graph, include=stages, exclude=("cxx_only",)).outputs


def runnable(node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
    """A copy of `node`, respelled if it is one of two that the Python linker runs badly."""
    if isinstance(node.op, CAReduce) and not inputs[0].ndim:
        return [inputs[0].astype(node.out.dtype)]
    if operation(node.outputs[0]) in (ops.Add, ops.Mul) and len(inputs) > 2:
        return [reduce(node.op, (x.astype(node.out.dtype) for x in inputs))]
    return copied(node, inputs)


def _for_numpy(node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
    if isinstance(node.op, CheckAndRaise) or operation(node.outputs[0]) in _VIEWS:
        return inputs[:1]
    if operation(node.outputs[0]) is ops.Composite:
        inner = node.op.scalar_op
        found = dict(zip(inner.inputs, inputs, strict=True))
        return flattened(inner.outputs, found, lambda x, y: Elemwise(x.op).make_node(*y).outputs)
    if isinstance(node.op, Elemwise) and (form := _WHOLE_ARRAY_FORMS.get(type(node.op.scalar_op))):
        return [form(*(x.astype(node.out.dtype) for x in inputs))]
    return runnable(node, inputs)


class Evaluator:
    """A graph linked once, to be evaluated at many values of `inputs`, from any thread.

    Inputs may be intermediate results. Parameter checks are skipped: bad values come out as NaN.
    """

    def __init__(self, inputs: Sequence[Variable], outputs: Sequence[Variable]) -> None:
        self._graph = list(inputs), list(outputs)
        stand_ins = {variable: variable.type() for variable in inputs}
        free = list(stand_ins.values())
        outputs = flattened(outputs, stand_ins, _for_numpy)
        self._shared = [x for x in graph_inputs(outputs) if isinstance(x, SharedVariable)]
        graph = FunctionGraph([*free, *self._shared], outputs, clone=False)
        self._run, self._inputs, self._outputs = PerformLinker().accept(graph).make_thunk()
        self._computed = [x for x, y in zip(self._outputs, outputs, strict=True) if y.owner]
        self._lock = threading.Lock()

    def __reduce__(self) -> tuple:
        return type(self), self._graph

    def __call__(self, *arguments: Any) -> list[Any]:
        values = [*map(np.asarray, arguments), *map(stored_value, self._shared)]
        with self._lock, np.errstate(all="ignore"):
            for cell, value in zip(self._inputs, values, strict=True):
                cell.storage[0] = value
            self._run()
            results = [cell.storage[0] for cell in self._outputs]
            # A graph has cycles, so it would hold large arrays until the collector came by.
            for cell in (*self._inputs, *self._computed):
                cell.storage[0] = None
            return results


def evaluate(outputs: Sequence[Variable], given: Mapping[Variable, Any] | None = None) -> list[Any]:
    """The values of `outputs`, with `given` standing for inputs or intermediate results."""
    given = given or {}
    return Evaluator(list(given), outputs)(*given.values())


def constant(variable: Variable) -> Any:
    """The value of a graph that depends on no free variable."""
    if isinstance(variable, Constant):
        return variable.data
    if isinstance(variable, SharedVariable):
        return stored_value(variable)
    if operation(variable) is ops.DimShuffle:  # by far the commonest, and it needs no linker
        return perform(variable.owner, [constant(variable.owner.inputs[0])])
    return evaluate([variable])[0]


def checksum(array: Any) -> int:
    if sp.issparse(array):
        return hash(tuple(map(checksum, (array.data, array.indices, array.indptr))))
    total = 0
    flags: Any = ["external_loop", "buffered", "zerosize_ok"]
    for chunk in np.nditer(np.asarray(array), flags, buffersize=_CHECKED_AT_ONCE):
        total = zlib.crc32(np.ascontiguousarray(chunk), total)
    return total


def perform(node: Apply, arguments: Sequence[Any]) -> Any:
    """The output of one plain node."""
    storage: list[list[Any]] = [[None]]
    node.op.perform(node, list(arguments), storage)
    return storage[0][0]


class BatchEvaluator:
    """Like `Evaluator`, but the arguments for `batched` and the results have one more axis."""

    def __init__(
        self,
        batched: Sequence[Variable],
        fixed: Sequence[Variable],
        outputs: Sequence[Variable],
        stabilise: bool = False,
    ) -> None:
        self._count, inputs = len(batched), [*batched, *fixed]
        self._is_looped = not all(map(_takes_an_extra_axis, ancestors(outputs)))
        if not self._is_looped:
            wider = {x: pt.tensor(dtype=x.dtype, shape=(None, *x.type.shape)) for x in batched}
            widened = vectorize_graph(_without_masks(outputs), wider)
            self._is_looped = any(map(_is_ragged, ancestors(widened)))
        if not self._is_looped:
            inputs, outputs = [*wider.values(), *fixed], widened
        if stabilise:
            outputs = stabilised(outputs, "specialize")
        elif not self._is_looped and ops.UPDATES & set(map(operation, ancestors(outputs))):
            outputs = with_whole_updates(list(outputs))
        self._evaluator = Evaluator(inputs, outputs)

    def __call__(self, *arguments: np.ndarray) -> list[np.ndarray]:
        if not self._is_looped:
            return self._evaluator(*arguments)
        rows = zip(*arguments[: self._count], strict=True)
        results = [self._evaluator(*row, *arguments[self._count :]) for row in rows]
        return [np.array(parts) for parts in zip(*results, strict=True)]


def _without_masks(outputs: Sequence[Variable]) -> list[Variable]:
    """Under a mask, as PyMC merges imputed values, PyTensor would update draw by draw."""

    def unmasked(node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
        mask = inputs[-1] if isinstance(node.op, ops.AdvancedIncSubtensor) else None
        if isinstance(mask, Constant) and mask.dtype == "bool" and mask.ndim == 1:
            return [node.op(*inputs[:-1], pt.constant(np.flatnonzero(mask.data)))]
        return node.outputs if inputs == node.inputs else copied(node, inputs)

    return flattened(outputs, {}, unmasked)


def _takes_an_extra_axis(variable: Variable) -> bool:
    """Sparse matrices have two axes, and the others' shapes or branches depend on values."""
    kind = operation(variable)
    is_masked = kind in (ops.AdvancedSubtensor, ops.AdvancedIncSubtensor) and any(
        getattr(x.type, "dtype", "") == "bool" and not isinstance(x, Constant)
        for x in variable.owner.inputs
    )
    is_uneven = is_masked or kind in (ops.IfElse, ops.Nonzero, ops.Unique, ops.Scan)
    return not (is_uneven or isinstance(variable.type, SparseTensorType))


def _is_ragged(variable: Variable) -> bool:
    """Whether a length or a slice's bound differs from one draw to the next."""
    is_batched = variable.owner is not None and isinstance(variable.owner.op, Blockwise)
    return is_batched and operation(variable) in (
        ops.Subtensor,
        ops.ARange,
        ops.Alloc,
        ops.Repeat,
        ops.Split,
    )
