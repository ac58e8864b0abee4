"""Derivatives of scalar graphs."""

from collections.abc import Collection
from functools import reduce
from itertools import compress
from operator import add

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Apply, Constant, Variable
from pytensor.graph.traversal import ancestors, explicit_graph_inputs, toposort

from pymc_biwls.compat import ops
from pymc_biwls.evaluation import Evaluator, operation
from pymc_biwls.families.special import trigamma

_TRIALS = 12  # points, at all of which a slope that is not zero would hardly vanish
_ROUNDING = 1e-9  # far above what cancellation leaves of a slope, and far below a true one
_FINE_STEP = 1e-6  # relative, for a score, which must be smooth enough to be differenced in turn


def _partial_derivative(node: Apply, position: int) -> Variable:
    """PyTensor's, or a difference where that is a slow series or is missing.

    A generic family's scores only shape the proposal, and no built-in one needs a difference.
    """
    if operation(node.out) is ops.Abs:  # as the switches beside it do, this takes 0 for positive
        return pt.switch(node.inputs[0] < 0, -1.0, 1.0)
    if operation(node.out) is ops.Psi:
        return trigamma(node.inputs[0])
    if operation(node.out) is ops.TrueDiv:  # with one division for both, and no square to overflow
        return (-node.out if position else 1) * pt.reciprocal(node.inputs[1].astype("float64"))
    if operation(node.out) is ops.Pow and not isinstance(node.inputs[1], Constant):
        base, power = node.inputs  # with no exponential or logarithm that the value does not need
        slope = pt.log(abs(base)) if position else power / base
        return pt.switch(pt.eq(base, 0), 0.0, node.out * slope)
    try:
        slope = node.op.pullback(node.inputs, node.outputs, [pt.constant(1.0, dtype="float64")])
        found = slope[position]
        if ops.ScalarLoop not in map(operation, ancestors([found], blockers=node.inputs)):
            return pt.as_tensor(found.astype("float64"))
    except NotImplementedError, AttributeError:
        pass
    before, x, after = node.inputs[:position], node.inputs[position], node.inputs[position + 1 :]
    step = _FINE_STEP * pt.switch(pt.eq(x, 0), 1.0, abs(x))
    return (node.op(*before, x + step, *after) - node.out) / step


def derivative(
    output: Variable, predictor: Variable, held: Collection[Variable] = ()
) -> Variable | None:
    """Forwards through the graph, so that a NaN in a branch that is not taken stays there."""
    slopes = {predictor: pt.constant(1.0, dtype="float64")}
    for node in toposort([output], blockers=[*held, predictor]):
        kind = operation(node.out)
        moving = [
            k for k, x in enumerate(node.inputs) if x in slopes and (kind, k) != (ops.Switch, 0)
        ]
        if not moving or not node.out.dtype.startswith("float"):
            continue
        if kind is ops.Switch:
            branches = (slopes.get(x, 0.0) for x in node.inputs[1:])
            slopes[node.out] = pt.switch(node.inputs[0], *branches)
            continue
        if kind in (ops.Maximum, ops.Minimum, ops.Clip):
            slope = slopes.get(node.inputs[-1], 0.0)
            for x in node.inputs[-2::-1]:
                slope = pt.switch(pt.eq(node.out, x), slopes.get(x, 0.0), slope)
            slopes[node.out] = slope
            continue
        partials = [_partial_derivative(node, k) for k in moving]
        terms = (x * slopes[node.inputs[k]] for k, x in zip(moving, partials, strict=True))
        slopes[node.out] = reduce(add, terms)
        if kind in (ops.Exp, ops.Softplus):  # an impossible event's probability is 0, and stays so
            slopes[node.out] = pt.switch(pt.eq(partials[0], 0), 0.0, slopes[node.out])
    return slopes.get(output)


def cancelling_maxima(output: Variable) -> list[Variable]:
    """Those that only guard against overflow, as in a `logsumexp`, as far as some trials show."""
    maxima = [x for x in ancestors([output]) if operation(x) is ops.Maximum]
    inner = {x for found in maxima for x in found.owner.inputs}
    slopes = {x: derivative(output, x) for x in maxima if x not in inner}
    if not (slopes := {x: slope for x, slope in slopes.items() if slope is not None}):
        return []
    inputs = list(explicit_graph_inputs([output]))
    evaluator = Evaluator(inputs, [output, *slopes.values()])
    trials = np.random.default_rng(0).uniform(0, 2, (_TRIALS, len(inputs)))
    found = np.array([evaluator(*row) for row in trials])
    found = found[np.isfinite(found[:, 0]), 1:]
    return list(compress(slopes, (abs(found) < _ROUNDING).all(axis=0))) if len(found) else []
