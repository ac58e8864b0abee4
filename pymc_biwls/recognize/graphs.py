"""Tidying and inspecting the graphs of a model."""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc import Model
from pytensor.compile import SharedVariable
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.traversal import ancestors, toposort

from pymc_biwls.native.interpreter import Program, evaluate, operation

_WRAPPERS = {"ViewOp", "Identity", "DeepCopyOp", "SpecifyShape", "Unbroadcast"}
_COMPOUNDS = {"Einsum", "Pad", "AllocDiag", "KroneckerProduct", "JoinDims", "SplitDims"}
_KEEP_THE_SIGN = {"Sqrt", "Pow", "Sign", "Reciprocal", "Cast", "DimShuffle", "Alloc", "Reshape"}
_KEEP_THE_SIGN |= {"Subtensor", "AdvancedSubtensor"}


class Graphs:
    """Graphs over some free variables, with what is known of their nodes.

    `point` gives each free variable a value, which only serves to find shapes.
    """

    def __init__(self, point: Mapping[Variable, np.ndarray]) -> None:
        self.point = dict(point)
        self._shapes: dict[Variable, tuple[int, ...]] = {}
        self._roots: dict[Variable, frozenset] = {}
        self._nodes: dict[tuple, Apply] = {}
        self._constants: dict[tuple, list[Constant]] = {}

    def shape(self, variable: Variable) -> tuple[int, ...]:
        if None not in variable.type.shape:
            return variable.type.shape
        if variable not in self._shapes:
            roots = list(self.roots(variable))
            Program(roots, [variable])(*(self.point[root] for root in roots), shapes=self._shapes)
        return self._shapes[variable]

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

    def _copy(self, node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
        name = operation(node.outputs[0])
        if name in _WRAPPERS:
            return inputs[:1]
        if name in ("Shape", "Shape_i") and self.roots(inputs[0]):
            shape = np.array(self.shape(inputs[0]), dtype="int64")
            return [self._unique(pt.constant(shape if name == "Shape" else shape[node.op.i]))]
        if name == "Second" and self.roots(inputs[0]):
            return [pt.alloc(inputs[1], *np.broadcast_shapes(*map(self.shape, inputs)))]
        if name in _COMPOUNDS and hasattr(node.op, "inner_outputs"):
            inner = dict(zip(node.op.inner_inputs, inputs, strict=True))
            return self.tidy(node.op.inner_outputs, inner)
        if name == "Sum" and (product := self._as_matrix_product(node, inputs[0])) is not None:
            return [product]
        key = (node.op, *inputs)
        if key not in self._nodes:
            self._nodes[key] = Apply(node.op, inputs, [output.type() for output in node.outputs])
        return self._nodes[key].outputs

    def _as_matrix_product(self, total: Apply, summand: Variable) -> Variable | None:
        """`(X * b).sum(axis)` as `X @ b`, which needs no array the size of X."""
        if operation(summand) != "Mul" or summand.ndim != 2 or total.op.axis not in ((0,), (1,)):
            return None
        data, *others = sorted(summand.owner.inputs, key=lambda x: bool(self.roots(x)))
        (axis,) = total.op.axis
        if len(others) != 1 or self.roots(data) or any(data.type.broadcastable):
            return None
        if others[0].type.broadcastable != (axis == 1, axis == 0):
            return None
        return pt.dot(data if axis == 1 else data.T, others[0].dimshuffle(axis))

    def _unique(self, variable: Variable) -> Variable:
        data = variable.data if isinstance(variable, Constant) else None
        if not isinstance(data, np.ndarray | np.generic):
            return variable
        sample = data.flat[:: data.size // 16 + 1].tobytes()
        known = self._constants.setdefault((variable.type, sample), [])
        for other in known:
            if other.data is data or np.array_equal(other.data, data):
                return other
        known.append(variable)
        return variable


def pending_nodes(outputs: Sequence[Variable], done: Mapping[Variable, Any]) -> list[Apply]:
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


def constant(variable: Variable) -> Any:
    """The value of a graph that depends on no free variable."""
    return evaluate([variable])[0]


def is_positive(variable: Variable) -> bool:
    """Whether `variable` is positive by construction, as a scale under a log transform is."""
    name = operation(variable)
    if name in ("Exp", "Softplus", "Sigmoid", "Abs", "Sqr"):
        return True
    if name in ("Add", "Mul", "TrueDiv"):
        return all(map(is_positive, variable.owner.inputs))
    if name in _KEEP_THE_SIGN:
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
    outputs: Sequence[Variable],
    names: Collection[str],
    among: Callable[[Variable], bool] = lambda _: True,
) -> str | None:
    """The first of the named operations that acts on a variable for which `among` holds."""
    for node in toposort(outputs):
        if (name := operation(node.outputs[0])) in names and among(node.outputs[0]):
            return name
    return None


def shared_in(model: Model) -> list[Variable]:
    """The shared variables, such as `pm.Data` and dimension lengths, that a model's terms use."""
    observed = [model.rvs_to_values[rv] for rv in model.observed_RVs]
    return [
        x
        for x in ancestors([*model.basic_RVs, *model.potentials, *observed])
        if isinstance(x, SharedVariable) and hasattr(x.type, "dtype")
    ]
