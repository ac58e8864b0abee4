"""Some elements of a graph, as one scalar graph over forms and columns of data."""

import math
from collections.abc import Callable, Iterator
from functools import reduce
from typing import Any

import numpy as np
import pytensor.tensor as pt
import scipy.sparse as sp
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.traversal import ancestors
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.elemwise import CAReduce, Elemwise

from pymc_biwls.compat import ops
from pymc_biwls.evaluation import constant, operation
from pymc_biwls.recognize.forms import Form
from pymc_biwls.recognize.inspection import first_equal
from pymc_biwls.recognize.linear import (
    LinearReader,
    NotLinear,
    is_gather,
    joined_positions,
    rearranged,
    updated_positions,
)

_LONGEST_UNROLLED = 24  # classes or components: a longer sum is over rows, or compiles for minutes


class RowsDiffer(NotLinear):
    """The rows need different scalar graphs: one for each value of `cases`."""

    def __init__(self, kind: type, cases: np.ndarray) -> None:
        super().__init__(kind)
        self.cases = cases


class Pointwise:
    """Walks down through element-wise operations, indexing and short sums, until `is_input` holds.

    An *index* gives, for each row, the flat position of the row's element in some variable.
    `sources` holds the variable and the index of each scalar input that stands for a form, and
    `data` the column of every other.
    """

    def __init__(self, reader: LinearReader, is_input: Callable[[Variable], bool]) -> None:
        self._reader, self._inspector, self._is_input = reader, reader.inspector, is_input
        self._scalars: dict[tuple[Variable, int], Variable] = {}
        self._indices: dict[tuple, list] = {}
        self.sources: dict[Variable, tuple[Variable, np.ndarray]] = {}
        self.data: dict[Variable, np.ndarray] = {}

    def form(self, scalar: Variable) -> Form:
        variable, index = self.sources[scalar]
        return self._reader.form(variable).take(index)

    def scalar(self, variable: Variable, index: np.ndarray) -> Variable:
        """The graph of the elements of `variable` at `index`."""
        index = first_equal(self._indices, index, index)
        if (variable, id(index)) not in self._scalars:
            self._scalars[variable, id(index)] = self._translate(variable, index)
        return self._scalars[variable, id(index)]

    def _translate(self, variable: Variable, index: np.ndarray) -> Variable:
        node, kind = variable.owner, operation(variable)
        if not self._inspector.roots(variable):
            return self._datum(np.asarray(constant(variable)), index)
        if node is None or not self._reader.is_sampled(variable) or self._is_input(variable):
            return self._input(variable, index)
        if is_gather(node, self._inspector):
            source = self._positions(node.inputs[0])
            return self.scalar(node.inputs[0], rearranged(node, source).ravel()[index])
        if isinstance(node.op, CheckAndRaise):
            holds = list(self._conditions(node.inputs[1:], variable, index))
            value = self.scalar(node.inputs[0], index)
            return pt.switch(reduce(pt.and_, holds), value, -np.inf) if holds else value
        if isinstance(node.op, Elemwise) and len(node.outputs) == 1:
            return self._elementwise(node, index)
        if kind in (ops.Join, ops.MakeVector):
            return self._joined(node, index)
        if variable.dtype.startswith("float") and self._reader.has_form(variable):
            return self._input(variable, index)
        if isinstance(node.op, OpFromGraph):
            return self.scalar(self._inspector.written_out(variable), index)
        if isinstance(node.op, CAReduce):
            return self._reduced(node, index)
        if kind in ops.DOTS and all(x.ndim == 2 for x in node.inputs):
            return self._dot(node, index)
        if kind in ops.UPDATES and not any(map(self._inspector.roots, node.inputs[2:])):
            return self._updated(node, index)
        if kind is ops.CumOp:
            return self._accumulated(node, index)
        return self._input(variable, index)

    def _positions(self, variable: Variable) -> np.ndarray:
        return np.arange(self._inspector.size(variable)).reshape(self._inspector.shape(variable))

    def _operand_index(self, operand: Variable, result: Variable, index: np.ndarray) -> np.ndarray:
        shape = self._inspector.shape(result)
        if self._inspector.shape(operand) == shape:
            return index
        if self._inspector.size(operand) == 1:
            return np.broadcast_to(0, len(index))
        return np.broadcast_to(self._positions(operand), shape).ravel()[index]

    def _elementwise(self, node: Apply, index: np.ndarray) -> Variable:
        def operand(position: int) -> Variable:
            variable = node.inputs[position]
            return self.scalar(variable, self._operand_index(variable, node.out, index))

        kind = operation(node.out)
        if kind is ops.Cast and node.out.dtype.startswith("float"):
            return operand(0).astype("float64")
        if kind is ops.Switch and isinstance(operand(0), Constant):
            return operand(1 if operand(0).data else 2)
        operands = list(map(operand, range(len(node.inputs))))
        if (result := _closed_form(kind, operands)) is None:
            result = Elemwise(node.op.scalar_op)(*operands)
        if kind is ops.Switch and not self._inspector.roots(condition := node.inputs[0]):
            # Every row computes both branches, which is too much where one calls a slow function.
            chosen = np.ravel(constant(condition))[self._operand_index(condition, node.out, index)]
            is_slow = not ops.SLOW.isdisjoint(map(operation, ancestors([result])))
            if is_slow and chosen.any() and not chosen.all():
                raise RowsDiffer(kind, chosen != 0)
        return result

    def _joined(self, node: Apply, index: np.ndarray) -> Variable:
        starts = np.cumsum([0, *map(self._inspector.size, node.inputs)])
        source = joined_positions(node, list(map(self._inspector.shape, node.inputs))).flat[index]
        operand = np.searchsorted(starts, source, side="right") - 1
        if np.all(operand == operand[0]):
            return self.scalar(node.inputs[operand[0]], source - starts[operand[0]])
        if self._reader.has_form(node.out):
            return self._input(node.out, index)
        raise RowsDiffer(operation(node.out), operand)

    def _reduced(self, node: Apply, index: np.ndarray) -> Variable:
        (operand,) = node.inputs
        axes = list(range(operand.ndim) if node.op.axis is None else node.op.axis)
        positions = np.moveaxis(self._positions(operand), axes, range(len(axes)))
        positions = positions.reshape(-1, self._inspector.size(node.out))
        if not 0 < len(positions) <= _LONGEST_UNROLLED or not node.out.ndim:
            return self._input(node.out, index)
        parts = [self.scalar(operand, part[index]) for part in positions]
        if node.out.dtype != "bool":  # a sum counts truths, where `+` would join them by "or"
            parts = [part.astype("float64") for part in parts]
        return reduce(Elemwise(node.op.scalar_op), parts)

    def _dot(self, node: Apply, index: np.ndarray) -> Variable:
        left, right = node.inputs
        row, column = np.divmod(index, self._inspector.shape(right)[1])
        if not self._inspector.roots(left):
            entries = sp.csr_array(constant(left))[row]
            return self._summed(node, right, entries, column, self._inspector.shape(right)[1])
        if not self._inspector.roots(right):
            entries = sp.csr_array(constant(right).T)[column]
            return self._summed(node, left, entries, row * entries.shape[1])
        pairs = zip(self._positions(left).T, self._positions(right), strict=True)
        if self._inspector.shape(right)[0] > _LONGEST_UNROLLED:
            raise NotLinear(operation(node.out))
        return pt.add(
            *(self.scalar(left, x[row]) * self.scalar(right, y[column]) for x, y in pairs)
        )

    def _summed(
        self, node: Apply, operand: Variable, entries: sp.csr_array, first: Any = 0, stride: int = 1
    ) -> Variable:
        """For each row of `entries`, the operand's elements that it weights, as in a stratum.

        A short row is padded with its last element, under a weight of zero.
        """
        lengths, total = np.diff(entries.indptr), pt.constant(0.0, dtype="float64")
        if lengths.max() > _LONGEST_UNROLLED:
            raise NotLinear(operation(node.out))
        for k in range(lengths.max()):
            place = np.maximum(entries.indptr[:-1] + np.minimum(k, lengths - 1), 0)
            weight = self._datum(entries.data[place] * (k < lengths), np.arange(len(lengths)))
            element = self.scalar(operand, first + stride * entries.indices[place].astype(int))
            total += weight * element
        return total

    def _updated(self, node: Apply, index: np.ndarray) -> Variable:
        old, new = node.inputs[:2]
        target = updated_positions(node, self._positions(old))
        source = np.broadcast_to(self._positions(new), target.shape).ravel()
        if node.op.set_instead_of_inc:
            latest = np.full(self._inspector.size(old), -1)
            latest[target.ravel()] = source
            if (is_new := latest[index] >= 0).any() and not is_new.all():
                raise RowsDiffer(operation(node.out), is_new)
            return self.scalar(new, latest[index]) if is_new[0] else self.scalar(old, index)
        shape = self._inspector.size(old), self._inspector.size(new)
        entries = sp.csr_array((np.ones(len(source)), (target.ravel(), source)), shape=shape)
        return self.scalar(old, index) + self._summed(node, new, entries[index])

    def _accumulated(self, node: Apply, index: np.ndarray) -> Variable:
        (operand,) = node.inputs
        shape, axis = self._inspector.shape(operand), node.op.axis
        if shape[axis] > _LONGEST_UNROLLED:
            raise NotLinear(operation(node.out))
        stride, last = math.prod(shape[axis:][1:]), np.unravel_index(index, shape)[axis]
        if last.min() < last.max():
            raise RowsDiffer(operation(node.out), last)
        parts = (self.scalar(operand, index - k * stride) for k in range(last[0] + 1))
        return reduce(pt.add if node.op.mode == "add" else pt.mul, parts)

    def _conditions(
        self, checks: list[Variable], value: Variable, index: np.ndarray
    ) -> Iterator[Variable]:
        """The row's share of the conditions whose conjunction `checks` is."""
        for check in checks:
            if operation(check) in (ops.ScalarFromTensor, ops.All, ops.MakeVector):
                yield from self._conditions(check.owner.inputs, value, index)
            elif self._inspector.roots(check):
                for part in self._aligned(check, self._inspector.shape(value)):
                    yield self.scalar(check, part.ravel()[index])

    def _aligned(self, check: Variable, shape: tuple[int, ...]) -> list[np.ndarray]:
        """The positions of a check in `shape`, or those for each class along its last axis."""
        positions = self._positions(check)
        options = [[positions]] if positions.ndim <= len(shape) else []
        if positions.ndim and positions.shape[-1] <= _LONGEST_UNROLLED:
            options.append(list(np.moveaxis(positions, -1, 0)))
        for parts in options:
            try:
                return [np.broadcast_to(part, shape) for part in parts]
            except ValueError:
                continue
        raise NotLinear("a parameter check that is not row by row")

    def _input(self, variable: Variable, index: np.ndarray) -> Variable:
        if not variable.dtype.startswith("float"):
            if self._reader.is_sampled(variable):
                raise NotLinear(operation(variable))
            scalar = self._input(variable.astype("float64"), index)
            return pt.neq(scalar, 0) if variable.dtype == "bool" else scalar
        self._reader.form(variable)  # raises if there is none
        self.sources[scalar := pt.dscalar()] = variable, index
        return scalar

    def _datum(self, value: np.ndarray, index: np.ndarray) -> Variable:
        is_boolean = value.dtype == bool
        column = value.ravel()[index if value.size > 1 else 0]
        if np.all(column == column.flat[0]):
            return pt.constant(column.flat[0], dtype="bool" if is_boolean else "float64")
        self.data[scalar := pt.dscalar()] = column
        return pt.neq(scalar, 0) if is_boolean else scalar


def _closed_form(kind: type, operands: list[Variable]) -> Variable | None:
    """What PyTensor's rewrites miss in a scalar graph.

    That is the log of a softmax, which would underflow, and a count's CDF at a small
    number, which is a short sum where PyMC calls a slow function.
    """
    if kind is ops.Log and operation(operands[0]) is ops.TrueDiv:
        odds, divisor = operands[0].owner.inputs
        if operation(odds) is ops.Exp:
            return odds.owner.inputs[0] - pt.log(divisor)
    count = {ops.GammaIncC: 0, ops.BetaInc: 1}.get(kind)
    if count is None or getattr(operands[count], "data", 0) not in range(1, _LONGEST_UNROLLED):
        return None
    a, x, series = operands[0], operands[-1], 1.0
    for k in range(int(operands[count].data) - 1, 0, -1):
        series = 1 + series * (x if kind is ops.GammaIncC else (a + (k - 1)) * (1 - x)) / k
    log_first = -x if kind is ops.GammaIncC else a * pt.log(x)
    return pt.exp(pt.minimum(log_first + pt.log(pt.as_tensor(series).astype("float64")), 0))
