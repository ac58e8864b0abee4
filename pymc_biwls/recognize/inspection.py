"""Tidying and inspecting the graphs of a model."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor import shared
from pytensor.compile import SharedVariable
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.traversal import ancestors, toposort
from pytensor.tensor.elemwise import Elemwise
from pytensor.tensor.exceptions import ShapeError

from pymc_biwls.compat import ops
from pymc_biwls.evaluation import constant, copied, evaluate, operation, pending_nodes

_KEEP_THE_SIGN = {ops.Sqrt, ops.Pow, ops.Sign, ops.Reciprocal, ops.Cast, *ops.GATHERS}
_SHAPED_BY_FLOATS = {ops.ARange, ops.Nonzero, ops.Unique}


class Inspector:
    """Graphs over some free variables, with what is known of their nodes.

    `point` gives each free variable a value, which only serves to find shapes.
    """

    def __init__(self, point: Mapping[Variable, np.ndarray]) -> None:
        self.point = dict(point)
        self._shapes: dict[Variable, tuple[int, ...]] = {}
        self._roots: dict[Variable, frozenset] = {}
        self._shape_setters: dict[Variable, frozenset] = {}
        self._copies: dict[tuple, Sequence[Variable]] = {}
        self._constants: dict[tuple, list] = {}

    def __reduce__(self) -> tuple:
        return type(self), (self.point,)

    def shape(self, variable: Variable) -> tuple[int, ...]:
        """At `point`, which is everywhere unless the variable has `shape_setters`."""
        if None not in variable.type.shape:
            return variable.type.shape
        for node in pending_nodes([variable], self._shapes):
            if (plain := self._plain_shape(node)) is not None:
                self._shapes[node.out] = plain
        if variable not in self._shapes:
            unknown = [
                x
                for x in ancestors([variable])
                if x is variable or (isinstance(x.type, pt.TensorType) and None in x.type.shape)
                if x not in self._shapes
            ]
            point = {root: self.point[root] for root in self.roots(variable)}
            shapes = evaluate([pt.shape(x) for x in unknown], point)
            self._shapes.update(zip(unknown, (tuple(x.tolist()) for x in shapes), strict=True))
        return self._shapes[variable]

    def _plain_shape(self, node: Apply) -> tuple[int, ...] | None:
        """For the commonest operations, which then need not be run on all the rows."""
        kind, shapes = operation(node.outputs[0]), list(map(self._known_shape, node.inputs))
        if len(node.outputs) > 1 or None in shapes:
            return None
        if isinstance(node.op, Elemwise):
            return np.broadcast_shapes(*shapes)
        if kind is ops.DimShuffle:
            return tuple(1 if axis == "x" else shapes[0][axis] for axis in node.op.new_order)
        if kind is ops.Dot and node.out.ndim == 2 and shapes[0][1] == shapes[1][0]:
            return shapes[0][0], shapes[1][1]
        return None

    def _known_shape(self, variable: Variable) -> Any:
        if isinstance(variable, SharedVariable):
            return getattr(constant(variable), "shape", None)
        static = getattr(variable.type, "shape", (None,))
        return self._shapes.get(variable) if None in static else static

    def shape_setters(self, variable: Variable) -> frozenset:
        """The free variables on whose values the shape of `variable` depends, as in `x[:k]`."""
        for node in pending_nodes([variable], self._shape_setters):
            setters = frozenset().union(*(self._shape_setters.get(x, ()) for x in node.inputs))
            self._shape_setters.update(dict.fromkeys(node.outputs, frozenset()))
            if unsettled := [x for x in node.outputs if None in getattr(x.type, "shape", ())]:
                setters |= self._own_shape_setters(node)
                self._shape_setters.update(dict.fromkeys(unsettled, setters))
        return self._shape_setters.get(variable, frozenset())

    def _own_shape_setters(self, node: Apply) -> frozenset:
        takes_floats = operation(node.outputs[0]) in _SHAPED_BY_FLOATS
        suspects = [
            x for x in node.inputs if takes_floats or "float" not in getattr(x.type, "dtype", "")
        ]
        roots = frozenset().union(*map(self.roots, suspects))
        if not roots or isinstance(node.op, Elemwise):
            return frozenset()
        unknown = [[pt.lscalar() for _ in getattr(x.type, "shape", ())] for x in node.inputs]
        try:
            shapes = node.op.infer_shape(node, [tuple(shape) for shape in unknown])
        except AttributeError, NotImplementedError, ShapeError:
            return roots
        lengths = [pt.as_tensor(length) for shape in shapes for length in shape or ()]
        return frozenset().union(*map(self.roots, self.tidy(lengths, {})))

    def size(self, variable: Variable) -> int:
        return int(np.prod(self.shape(variable)))

    def roots(self, variable: Variable) -> frozenset:
        """The free variables on which `variable` depends."""
        if variable in self.point:
            return frozenset([variable])
        if variable.owner is None:
            return frozenset()
        if variable not in self._roots:
            for node in pending_nodes([variable], self._roots):
                roots = frozenset().union(*map(self.roots, node.inputs))
                self._roots.update(dict.fromkeys(node.outputs, roots))
        return self._roots[variable]

    def tidy(self, outputs: Sequence[Variable], replaced: dict[Variable, Variable]) -> list:
        """Copy `outputs` with shapes as constants, wrappers gone and equal nodes made one.

        `replaced` maps variables to their stand-ins, and gains every variable copied.
        """
        for node in pending_nodes(outputs, replaced):
            inputs = [replaced[x] if x in replaced else self._unique(x) for x in node.inputs]
            replaced.update(zip(node.outputs, self._copy(node, inputs), strict=True))
        return [replaced.get(output, output) for output in outputs]

    def written_out(self, variable: Variable) -> Variable:
        """The inner graph of the operation that makes `variable`, on that operation's inputs."""
        node = variable.owner
        inner = dict(zip(node.op.inner_inputs, node.inputs, strict=True))
        return self.tidy(node.op.inner_outputs, inner)[variable.index]

    def _has_fixed_shape(self, variable: Variable) -> bool:
        return bool(self.roots(variable)) and not self.shape_setters(variable)

    def _copy(self, node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
        key = (node.op, *inputs)
        if key not in self._copies:
            self._copies[key] = self._simplified(node, inputs)
        return self._copies[key]

    def _simplified(self, node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
        kind = operation(node.outputs[0])
        # Only an axis that is known to have length 1 may broadcast.
        marks = kind is ops.SpecifyShape and node.out.broadcastable != inputs[0].broadcastable
        if kind in ops.NO_OPS and not marks:
            return inputs[:1]
        if kind in (ops.Shape, ops.Shape_i) and self._has_fixed_shape(inputs[0]):
            shape = np.array(self.shape(inputs[0]), dtype="int64")
            return [self._unique(pt.constant(shape if kind is ops.Shape else shape[node.op.i]))]
        is_filling = kind is ops.Second and self._has_fixed_shape(inputs[0])
        if is_filling and not self.shape_setters(inputs[1]):
            return [pt.alloc(inputs[1], *np.broadcast_shapes(*map(self.shape, inputs)))]
        if kind in ops.COMPOUNDS and hasattr(node.op, "inner_outputs"):
            inner = dict(zip(node.op.inner_inputs, inputs, strict=True))
            return self.tidy(node.op.inner_outputs, inner)
        if kind is ops.Split and self.roots(inputs[0]) and not self.roots(inputs[1]):
            edges = pairwise(np.append(0, evaluate(inputs[1:])[0]).cumsum().tolist())
            return [inputs[0][(slice(None),) * node.op.axis + (slice(*x),)] for x in edges]
        if kind is ops.SplineWrapper and (line := _as_broken_line(node.op.spline, *inputs)):
            return self.tidy(line, {})
        if kind is ops.Sum and (product := self._as_matrix_product(node, inputs[0])) is not None:
            return [product]
        return copied(node, inputs)

    def _as_matrix_product(self, total: Apply, summand: Variable) -> Variable | None:
        """`(X * b).sum(axis)` as `X @ b`, which needs no array the size of X."""
        if (
            operation(summand) is not ops.Mul
            or summand.ndim != 2
            or total.op.axis not in ((0,), (1,))
        ):
            return None
        if not summand.dtype == total.out.dtype == "float64":  # a sum widens types; a dot does not
            return None
        data, *others = sorted(summand.owner.inputs, key=lambda x: bool(self.roots(x)))
        (axis,) = total.op.axis
        if len(others) != 1 or self.roots(data) or any(data.type.broadcastable):
            return None
        if others[0].type.broadcastable != (axis == 1, axis == 0) or not self.roots(others[0]):
            return None
        return pt.dot(data if axis == 1 else data.T, others[0].dimshuffle(axis))

    def _unique(self, variable: Variable) -> Variable:
        data = variable.data if isinstance(variable, Constant) else None
        if not isinstance(data, np.ndarray | np.generic):
            return variable
        return first_equal(self._constants, data, variable, variable.type)


def _as_broken_line(spline: Any, x: Variable) -> list[Variable]:
    """`pm.Interpolated`'s spline as a graph. Numba would call SciPy's, and cache nothing."""
    knots, heights = spline.get_knots(), spline.get_coeffs()
    if len(knots) != len(heights) or spline.ext != 1:
        return []
    arrays = knots[1:-1], knots, heights, np.diff(heights) / np.diff(knots)
    inner, *tables = map(shared, arrays)  # so that their length is no part of the code
    piece = pt.searchsorted(inner, x.ravel())
    starts, levels, slopes = (table[piece] for table in tables)
    found = (levels + slopes * (x.ravel() - starts)).reshape(x.shape, ndim=x.ndim)
    found = pt.switch((x < knots[0]) | (x > knots[-1]), 0, found).astype(x.dtype)
    return [pt.specify_shape(found, x.type.shape)]


def first_equal(known: dict[tuple, list], array: Any, holder: Any, kind: Any = None) -> Any:
    """The holder of the first array of this kind that `known` was shown and that equals `array`."""
    alike = known.setdefault((kind, array.flat[:: array.size // 16 + 1].tobytes()), [])
    for other, its_holder in alike:
        if other is array or np.array_equal(other, array):
            return its_holder
    alike.append((array, holder))
    return holder


def is_positive(variable: Variable) -> bool:
    """Whether `variable` is positive by construction, as a scale under a log transform is."""
    kind = operation(variable)
    if kind in (ops.Exp, ops.Softplus, ops.Sigmoid, ops.Abs, ops.Sqr):
        return True
    if kind in (ops.Add, ops.Mul, ops.TrueDiv):
        return all(map(is_positive, variable.owner.inputs))
    if kind in _KEEP_THE_SIGN:
        return is_positive(variable.owner.inputs[0])
    return isinstance(variable, Constant) and bool(np.all(variable.data > 0))


def data_in(outputs: Iterable[Variable]) -> list[Variable]:
    """The constant and shared arrays from which `outputs` are computed."""
    return [
        x
        for x in ancestors(outputs)
        if isinstance(x, Constant | SharedVariable) and hasattr(x.type, "dtype")
    ]


def first_operation(
    outputs: Sequence[Variable], kinds: Collection[type], among: Callable[[Variable], bool]
) -> type | None:
    """The first of these operations that acts on a variable for which `among` holds."""
    results = (node.outputs[0] for node in toposort(outputs))
    return next((operation(x) for x in results if operation(x) in kinds and among(x)), None)
