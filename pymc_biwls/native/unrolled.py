"""A user's graph of small arrays, written out number by number.

PyTensor's own code allocates each array, which takes longer than the arithmetic of an LKJ or a
Dirichlet prior, and it compiles each operation on its own.
"""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.traversal import toposort
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import CAReduce, Elemwise

from pymc_biwls.compat import define, ops
from pymc_biwls.evaluation import flattened, operation, runnable, stabilised
from pymc_biwls.native.elementwise import NotElementwise
from pymc_biwls.native.routine import loop
from pymc_biwls.native.scalar_code import ScalarCode

SMALL = 32
"""The most elements in an array that is written out."""
_MOST_NUMBERS = 1500  # of arithmetic, from which Numba takes longer over them than over arrays

# Operations that only move and add up their leading inputs, by how many those are
_LINEAR = dict.fromkeys(ops.GATHERS | ops.NO_OPS, 1) | dict.fromkeys(ops.UPDATES, 2)
_LINEAR |= {ops.ScalarFromTensor: 1, ops.TensorFromScalar: 1, ops.Split: 1, ops.CumOp: 1}
_LINEAR |= {ops.Join: SMALL, ops.MakeVector: SMALL}
_REDUCING = {ops.Add, ops.Mul, ops.Maximum, ops.Minimum, ops.AND, ops.OR}


def unrolled(inputs: Sequence[Variable], outputs: Sequence[Variable]) -> Callable:
    """A function of the inputs' arrays that adds to the outputs'."""
    if not all(isinstance(x.type, pt.TensorType) and is_small(x.type.shape) for x in inputs):
        raise NotElementwise
    outputs = flattened(stabilised(flattened(outputs, {}, runnable)), {}, runnable)
    # An array of objects holds graphs of scalars, and any other is known.
    arrays: dict[Variable, Any] = {}
    sources: dict[Variable, str] = {}
    for k, x in enumerate(inputs):
        scalars = [pt.scalar(dtype=x.dtype) for _ in range(np.prod(x.type.shape, dtype=int))]
        sources |= {scalar: f"input{k}.flat[{j}]" for j, scalar in enumerate(scalars)}
        arrays[x] = _packed(scalars, x.type.shape)

    def array(x: Variable) -> Any:
        return x.data if isinstance(x, Constant) else arrays[x]

    count = 0
    for node in toposort(outputs):
        results = _applied(node, [*map(array, node.inputs)])
        arrays.update(zip(node.outputs, results, strict=True))
        count += _is_graph(results[0]) and isinstance(node.op, Elemwise) and results[0].size
        if count > _MOST_NUMBERS or any(_is_graph(x) and x.size > SMALL**2 for x in results):
            raise NotElementwise

    targets = {
        f"result{k}[{j}]": scalar
        for k, output in enumerate(outputs)
        for j, scalar in enumerate(_as_graphs(array(output)).flat)
    }
    code = ScalarCode(sources, [*targets.values()], fixed=sources)
    names = [f"input{k}" for k in range(len(inputs))] + [f"result{k}" for k in range(len(outputs))]
    lines = [f"def run({', '.join(names)}):", *code.before_loop]
    lines += map("{} += {}".format, targets, code.results, strict=True)
    return loop(define("\n    ".join(lines), "run", code.names), may_allocate=True)


def is_small(shape: tuple) -> bool:
    return None not in shape and bool(np.prod(shape) <= SMALL)


def _applied(node: Apply, inputs: list) -> list:
    op, kind = node.op, operation(node.outputs[0])
    if kind in (ops.Shape, ops.Shape_i):
        return _performed(node, [np.zeros(np.shape(inputs[0]))])
    if not any(map(_is_graph, inputs)):
        return _performed(node, inputs)
    if kind in _LINEAR and not isinstance(op, Elemwise | Blockwise):
        is_plain = getattr(op, "mode", "add") == "add" or kind is not ops.CumOp
        if is_plain and not any(map(_is_graph, inputs[_LINEAR[kind] :])):
            return _by_probing(node, inputs[: _LINEAR[kind]], inputs[_LINEAR[kind] :])
    first, *others = map(_as_graphs, inputs)
    if isinstance(op, CheckAndRaise):
        holds = reduce(pt.and_, (x.item() for x in others))
        is_checked = any(map(_is_graph, inputs[1:])) or not all(inputs[1:])
        return [_each(lambda x: pt.switch(holds, x, np.nan), first) if is_checked else inputs[0]]
    if isinstance(op, Elemwise) and len(node.outputs) == 1:
        return [_each(op, first, *others)]
    if isinstance(op, CAReduce) and type(op.scalar_op) in _REDUCING and first.size:
        axes = range(first.ndim) if op.axis is None else op.axis
        rows = _each(lambda x: x.astype(node.out.dtype), first)
        rows = np.moveaxis(rows, axes, range(len(axes)))
        rows = rows.reshape(-1, *(shape := rows.shape[len(axes) :]))
        columns = rows.reshape(len(rows), -1).T
        return [_packed([reduce(Elemwise(op.scalar_op), x) for x in columns], shape)]
    if kind is ops.Dot and first.size:
        product = np.matmul(first, *others)
        return [product if _is_graph(product) else _packed([product], ())]
    raise NotElementwise


def _by_probing(node: Apply, moved: list, settings: list) -> list[np.ndarray]:
    """A linear operation, whose coefficients show when one number at a time is set to 1."""
    probes = [np.zeros(np.shape(x), y.dtype) for x, y in zip(moved, node.inputs, strict=False)]
    results = [np.asarray(x) for x in _performed(node, [*probes, *settings])]
    terms: list[list] = [[[] for _ in range(x.size)] for x in results]
    for probe, given in zip(probes, moved, strict=True):
        for j, scalar in enumerate(_as_graphs(given).flat):
            if isinstance(scalar, Constant) and not scalar.data:
                continue
            probe.flat[j] = 1
            for own, found in zip(terms, _performed(node, [*probes, *settings]), strict=True):
                for place in np.flatnonzero(found):
                    own[place] += [scalar] * int(np.ravel(found)[place])
            probe.flat[j] = 0
    return [
        _packed([reduce(pt.add, x) if x else pt.constant(0, dtype=y.dtype) for x in own], y.shape)
        for own, y in zip(terms, results, strict=True)
    ]


def _performed(node: Apply, inputs: list) -> list:
    cells: list[list] = [[None] for _ in node.outputs]
    node.op.perform(node, inputs, cells)
    return [cell[0] for cell in cells]


def _is_graph(array: Any) -> bool:
    return isinstance(array, np.ndarray) and array.dtype == object


def _as_graphs(array: Any) -> np.ndarray:
    if _is_graph(array):
        return array
    array = np.asarray(array)
    return _packed([*map(partial(pt.constant, dtype=array.dtype), array.flat)], array.shape)


def _each(function: Callable, *arrays: np.ndarray) -> np.ndarray:
    elements = np.broadcast(*arrays, arrays[0])
    return _packed([function(*x[:-1]) for x in elements], elements.shape)


def _packed(scalars: list, shape: tuple) -> np.ndarray:
    return np.fromiter(scalars, object, len(scalars)).reshape(shape)
