"""A user's graph that treats the rows of its arrays alike and apart, as a loop over one row's code.

Cut points by group are such rows. PyTensor's own code for them takes half a minute to compile.
"""

import math
from collections.abc import Callable, Sequence

import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.traversal import toposort
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.elemwise import CAReduce, Elemwise

from pymc_biwls.compat import define, ops
from pymc_biwls.evaluation import operation
from pymc_biwls.native.elementwise import NotElementwise
from pymc_biwls.native.routine import loop


def row_count(inputs: Sequence[Variable]) -> int:
    shapes: list[tuple] = [getattr(x.type, "shape", (None,)) for x in inputs]
    if any(None in shape for shape in shapes) or not any(len(shape) > 1 for shape in shapes):
        raise NotElementwise
    return max(shape[0] for shape in shapes if len(shape) > 1)


def row_width(variable: Variable, rows: int) -> int:
    """Zero unless the variable has the rows."""
    shape = variable.type.shape
    return math.prod(shape[1:]) if shape[:1] == (rows,) else 0


def one_row(
    inputs: Sequence[Variable], output: Variable, rows: int
) -> tuple[list[Variable], Variable]:
    """Inputs with a single row, and the graph in them of that row of `output`, or of its sum."""
    is_sum = operation(output) is ops.Sum and not output.ndim
    output = output.owner.inputs[0] if is_sum else output
    short = {x: x.type.clone(shape=(1, *x.type.shape[1:]))() for x in inputs if row_width(x, rows)}
    for node in toposort([output]):
        if any(x in short for x in node.inputs):
            if len(node.outputs) > 1 or not _keeps_rows_apart(node, short, rows):
                raise NotElementwise
            arguments = [short.get(x, x) for x in node.inputs]
            if operation(node.out) is ops.Alloc:
                arguments[1] = 1
            short[node.out] = node.op(*arguments)
    if output not in short or None in output.type.shape:
        raise NotElementwise
    return [short.get(x, x) for x in inputs], pt.sum(short[output]) if is_sum else short[output]


def _keeps_rows_apart(node: Apply, short: dict[Variable, Variable], rows: int) -> bool:
    op, kind, first = node.op, operation(node.out), node.inputs[0]
    if node.out.type.shape[:1] != (rows,):
        return False
    if isinstance(op, Elemwise) or (kind is ops.Join and op.axis):
        return all(x in short or x.type.shape[0] == 1 for x in node.inputs)
    if first not in short:
        return False
    if kind is ops.IncSubtensor:
        _, new, *indices = node.inputs
        is_whole = new.ndim == first.ndim - sum(not isinstance(x, slice) for x in op.idx_list)
        fits = is_whole if new in short else not is_whole or new.type.shape[0] == 1
        return fits and op.idx_list[0] == slice(None) and short.keys().isdisjoint(indices)
    if any(x in short for x in node.inputs[1:]):
        return False
    if isinstance(op, CAReduce):
        return op.axis is not None and 0 not in op.axis
    if kind is ops.Subtensor:
        return op.idx_list[0] == slice(None)
    if kind is ops.DimShuffle:
        return op.new_order[0] == 0
    if kind is ops.CumOp:
        return bool(op.axis)
    return isinstance(op, CheckAndRaise) or (kind is ops.Alloc and first.ndim == node.out.ndim)


def row_loop(function: Callable, rows: int, widths: Sequence[int]) -> Callable:
    """Run `function` on each row of some arrays, and on the whole of those without a width."""
    arrays = [f"array{k}" for k in range(len(widths))]
    parts = (f"{x}.ravel()[i * {width} :]" for x, width in zip(arrays, widths, strict=True))
    source = f"def run({', '.join(arrays)}):\n    for i in range({rows}): row({', '.join(parts)})"
    return loop(define(source, "run", {"row": function}), may_allocate=True)
