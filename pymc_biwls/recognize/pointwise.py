"""The element-wise part of a graph, as a scalar graph over forms and columns of data."""

from collections.abc import Callable
from functools import reduce

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.raise_op import CheckAndRaise
from pytensor.tensor.elemwise import Elemwise

from pymc_biwls.native.interpreter import operation
from pymc_biwls.recognize.forms import Form
from pymc_biwls.recognize.graphs import constant
from pymc_biwls.recognize.linear import GATHERS, LinearReader, NotLinear, rearranged

Path = tuple[Apply, ...]
"""The gathering nodes between a variable and the output, innermost first."""


class Pointwise:
    """`output`, for one element, in terms of the scalar inputs that key `forms` and `data`.

    The walk goes down from `variable` through element-wise operations and indexing, until
    `is_input` holds. All forms and data broadcast against `variable`.
    """

    def __init__(
        self, reader: LinearReader, variable: Variable, is_input: Callable[[Variable], bool]
    ) -> None:
        self._reader, self._is_input = reader, is_input
        self._scalars: dict[tuple[Variable, Path], Variable] = {}
        self.forms: dict[Variable, Form] = {}
        self.data: dict[Variable, np.ndarray] = {}
        self.output = self._scalar(variable, ())

    def _scalar(self, variable: Variable, path: Path) -> Variable:
        if all(variable.type.broadcastable):
            path = ()
        if (variable, path) not in self._scalars:
            self._scalars[variable, path] = self._translate(variable, path)
        return self._scalars[variable, path]

    def _translate(self, variable: Variable, path: Path) -> Variable:
        graphs, node = self._reader.graphs, variable.owner
        if not graphs.roots(variable):
            return self._datum(np.asarray(constant(variable)), path)
        if node is None or self._is_input(variable):
            return self._input(variable, path)
        if operation(variable) in GATHERS and not any(map(graphs.roots, node.inputs[1:])):
            if (element := self._element(node)) is not None:
                return self._scalar(element, path)
            return self._scalar(node.inputs[0], (node, *path))
        if isinstance(node.op, CheckAndRaise):
            holds = [self._scalar(x, path) for x in self._conditions(node.inputs[1:])]
            value = self._scalar(node.inputs[0], path)
            return pt.switch(reduce(pt.and_, holds), value, -np.inf) if holds else value
        if not isinstance(node.op, Elemwise) or len(node.outputs) > 1:
            return self._input(variable, path)
        if operation(variable) == "Switch":
            if operation(node.inputs[0]) == "EQ" and _is_rounding_guard(node):
                return self._scalar(node.inputs[2], path)
            if isinstance(condition := self._scalar(node.inputs[0], path), Constant):
                return self._scalar(node.inputs[1 if condition.data else 2], path)
        if operation(variable) == "Cast" and variable.dtype.startswith("float"):
            return self._scalar(node.inputs[0], path).astype("float64")
        return Elemwise(node.op.scalar_op)(*(self._scalar(x, path) for x in node.inputs))

    def _element(self, gather: Apply) -> Variable | None:
        """The one operand of a stack that `gather` picks out again, if that is what it does."""
        source = gather.inputs[0]
        if operation(source) not in ("MakeVector", "Join") or gather.out.ndim >= source.ndim:
            return None
        graphs, parts = self._reader.graphs, source.owner.inputs
        shape = graphs.shape(source)
        if len(parts) != shape[-1] or getattr(source.owner.op, "axis", 0) != source.ndim - 1:
            return None
        positions = np.arange(graphs.size(source)).reshape(shape)
        picked = rearranged(gather, positions)
        for number, part in enumerate(parts):
            if np.array_equal(picked, positions[..., number]):
                return part[..., 0] if part.ndim else part
        return None

    def _conditions(self, checks: list[Variable]) -> list[Variable]:
        """The element-wise conditions whose conjunction `checks` is."""
        found = []
        for check in checks:
            if operation(check) in ("ScalarFromTensor", "All", "MakeVector"):
                found += self._conditions(check.owner.inputs)
            elif self._reader.graphs.roots(check):
                found.append(check)
        return found

    def _index(self, shape: tuple[int, ...], path: Path) -> np.ndarray:
        index = np.arange(int(np.prod(shape))).reshape(shape)
        for node in path:
            source = self._reader.graphs.shape(node.inputs[0])
            if index.ndim > len(source):
                raise NotLinear("a parameter check that is not row by row")
            index = rearranged(node, np.broadcast_to(index, source))
        return index

    def _input(self, variable: Variable, path: Path) -> Variable:
        if not variable.dtype.startswith("float"):
            if not self._reader.sampled.isdisjoint(self._reader.graphs.roots(variable)):
                raise NotLinear(operation(variable))
            return self._input(variable.astype("float64"), path).astype(variable.dtype)
        form, scalar = self._reader.form(variable), pt.dscalar()
        self.forms[scalar] = form.take(self._index(form.shape, path)) if path else form
        return scalar

    def _datum(self, value: np.ndarray, path: Path) -> Variable:
        is_boolean = value.dtype == bool
        if value.size == 1 or (is_boolean and value.size and value.min() == value.max()):
            return pt.constant(value.flat[0], dtype="bool" if is_boolean else "float64")
        scalar = pt.dscalar()
        self.data[scalar] = value.ravel()[self._index(value.shape, path)] if path else value
        return pt.neq(scalar, 0) if is_boolean else scalar


def _is_rounding_guard(switch: Apply) -> bool:
    """Whether this is `switch(p == c, nearly c, p)`, as Bambi writes to keep p off 0 and 1."""
    condition, substitute, value = switch.inputs
    tested, bound = condition.owner.inputs
    try:
        return tested is value and bool(np.all(abs(constant(substitute) - constant(bound)) < 1e-6))
    except KeyError:
        return False
