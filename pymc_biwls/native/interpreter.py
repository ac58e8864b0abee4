"""Evaluate PyTensor graphs with NumPy, one node at a time, compiling nothing."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
import scipy.special
from pytensor.compile import SharedVariable
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.replace import vectorize_graph
from pytensor.graph.traversal import ancestors, toposort
from pytensor.raise_op import CheckAndRaise
from pytensor.sparse import SparseTensorType
from pytensor.tensor.blockwise import Blockwise
from pytensor.tensor.elemwise import Elemwise

from pymc_biwls.native.internals import stored_value

# Operations that PyTensor's Python backend would loop over one number at a time.
_UFUNCS: dict[str, Callable] = {
    "Softplus": lambda x: np.logaddexp(0, x),
    "Second": lambda first, second: np.broadcast_arrays(first, second)[1],
    "Cast": lambda x: x,
    "Identity": lambda x: x,
    "Clip": np.clip,
    "Psi": scipy.special.digamma,
    "Erfcx": scipy.special.erfcx,
    "Add": lambda first, *others: sum(others, first),
    "Mul": lambda first, *others: first * _UFUNCS["Mul"](*others) if others else first,
}


def operation(variable: Variable) -> str:
    """The class name of the operation that makes `variable`, inside any Elemwise or Blockwise."""
    if variable.owner is None:
        return ""
    op = variable.owner.op
    return type(getattr(op, "scalar_op", op) if isinstance(op, Elemwise) else _core(op)).__name__


def _core(op: Any) -> Any:
    return op.core_op if isinstance(op, Blockwise) else op


def perform(node: Apply, arguments: Sequence[Any]) -> list[Any]:
    """The outputs of one node. Parameter checks are skipped: bad values come out as NaN."""
    op = node.op
    if isinstance(op, CheckAndRaise):
        return [arguments[0]]
    if isinstance(op, OpFromGraph):
        return evaluate(op.inner_outputs, dict(zip(op.inner_inputs, arguments, strict=True)))
    name = operation(node.outputs[0])
    if isinstance(op, Elemwise) and (dtype := node.outputs[0].dtype).startswith("float"):
        # NumPy would take the reciprocal of an integer as an integer, and log(int8) in float16.
        arguments = [np.asarray(argument, dtype=dtype) for argument in arguments]
    if isinstance(op, Elemwise) and name in _UFUNCS:
        return [np.asarray(_UFUNCS[name](*arguments), dtype=node.out.dtype)]
    if isinstance(op, Blockwise):
        return _perform_batched(node, arguments)
    storage: list[list[Any]] = [[None] for _ in node.outputs]
    op.perform(node, list(arguments), storage)
    return [cell[0] for cell in storage]


def _perform_batched(node: Apply, arguments: Sequence[np.ndarray]) -> list[np.ndarray]:
    if operation(node.outputs[0]) == "Dot":
        left, right = arguments
        if left.ndim == 3 and len(left) == 1 and right.shape[-1] == 1:
            return [(right[..., 0] @ left[0].T)[..., None]]  # one product for all the draws
        return [np.matmul(left, right)]
    batch_ndim = node.op.batch_ndim(node)
    core = node.op.core_op.make_node(
        *(pt.tensor(dtype=x.dtype, shape=x.type.shape[batch_ndim:]) for x in node.inputs)
    )
    batch = np.broadcast_shapes(*(argument.shape[:batch_ndim] for argument in arguments))
    spread = [np.broadcast_to(x, batch + x.shape[batch_ndim:]) for x in arguments]
    results = [perform(core, [x[(*index, ...)] for x in spread]) for index in np.ndindex(batch)]
    return [np.reshape(parts, batch + np.shape(parts[0])) for parts in zip(*results, strict=True)]


class Program:
    """A graph put in order once, to be evaluated at many values of `inputs`."""

    def __init__(self, inputs: Sequence[Variable], outputs: Sequence[Variable]) -> None:
        self._inputs, self._outputs = list(inputs), list(outputs)
        self._nodes = list(toposort(self._outputs, blockers=self._inputs))
        self._uses = Counter([*outputs, *(x for node in self._nodes for x in node.inputs)])

    def __call__(self, *arguments: Any, shapes: dict | None = None) -> list[Any]:
        """Evaluate, freeing each array after its last use; note every shape met in `shapes`."""
        values, uses = dict(zip(self._inputs, arguments, strict=True)), self._uses.copy()

        def fetch(variable: Variable) -> Any:
            value = values[variable] if variable in values else _root_value(variable)
            if shapes is not None:
                shapes[variable] = getattr(value, "shape", ())
            uses[variable] -= 1
            if not uses[variable]:
                values.pop(variable, None)
            return value

        with np.errstate(all="ignore"):
            for node in self._nodes:
                results = perform(node, [fetch(variable) for variable in node.inputs])
                values.update(zip(node.outputs, results, strict=True))
        return [fetch(variable) for variable in self._outputs]


def batched_program(
    batched: Sequence[Variable], fixed: Sequence[Variable], outputs: Sequence[Variable]
) -> Callable[..., list[np.ndarray]]:
    """A program whose leading arguments, those for `batched`, have an extra first axis."""
    if not any(isinstance(x.type, SparseTensorType) for x in ancestors(outputs)):
        wider = {x: pt.tensor(dtype=x.dtype, shape=(None, *x.type.shape)) for x in batched}
        return Program([*wider.values(), *fixed], vectorize_graph(outputs, wider))
    program, count = Program([*batched, *fixed], outputs), len(batched)

    def one_at_a_time(*arguments: np.ndarray) -> list[np.ndarray]:
        """PyTensor's sparse operations take no extra axis."""
        rows = zip(*arguments[:count], strict=True)
        results = [program(*map(np.asarray, row), *arguments[count:]) for row in rows]
        return [np.array(parts) for parts in zip(*results, strict=True)]

    return one_at_a_time


def evaluate(outputs: Sequence[Variable], given: Mapping[Variable, Any] | None = None) -> list[Any]:
    """The values of `outputs`, with `given` standing for inputs or intermediate results."""
    given = given or {}
    return Program(list(given), outputs)(*given.values())


def _root_value(variable: Variable) -> Any:
    if isinstance(variable, Constant):
        return variable.data
    if isinstance(variable, SharedVariable):
        return stored_value(variable)
    raise KeyError(f"No value was given for {variable}.")
