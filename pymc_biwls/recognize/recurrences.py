"""Turn a `cumsum`, a `scan` or a fixed factor of Normal noise into the variable itself.

Each value of the series depends on all the noise before it, but the noise on a few values only.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from functools import reduce
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import pytensor
import pytensor.tensor as pt
from pytensor.gradient import disconnected_grad
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.replace import vectorize_graph
from pytensor.graph.traversal import ancestors, toposort
from scipy.linalg import solve_triangular

from pymc_biwls.compat import ops, scan_step
from pymc_biwls.evaluation import constant, evaluate, operation
from pymc_biwls.matrices import DENSE_SHARE
from pymc_biwls.recognize.inspection import Inspector
from pymc_biwls.recognize.pencils import ROUNDING, SMALL_ORDER, sparse_times

_SHORTEST = 8  # steps: a shorter series is as cheap in its dense form
_LONGEST_LEAD = 12  # steps before the noise begins
_PROBES = 8


class Inversion(NamedTuple):
    """`series` is a new variable of the noise's shape: the steps that the noise drives."""

    series: Variable
    replaced: dict[Variable, Variable]
    """The noise and the recurrence's output, as graphs over `series`."""
    of_noise: Variable
    """The series as a graph over the noise."""
    log_scales: Variable
    """Broadcast over the noise, these sum to the log Jacobian from the series to it."""


class _Recurrence(NamedTuple):
    axis: int
    lead: Callable[[int], Variable | None]
    """The first few steps, with time first."""
    step: Callable[[Variable], Variable]
    """From a series, with time first, to what each value would be given those before it."""


def inverted(
    output: Variable, noises: Collection[Variable], inspector: Inspector
) -> Inversion | None:
    """By the first of `noises` that has one element, times a scale, in each late step."""
    if _is_mixing(output.owner, inspector):
        return _unmixed(output, noises, inspector)
    if not (recurrence := _recurrence(output, inspector)):
        return None
    length, *state = inspector.shape(whole := pt.moveaxis(output, recurrence.axis, 0))
    for noise in (x for x in noises if x in inspector.roots(output)):
        driven, rest = divmod(inspector.size(noise), int(np.prod(state)))
        if rest or driven < _SHORTEST or not 0 <= (lead := length - driven) <= _LONGEST_LEAD:
            continue
        if lead and recurrence.lead(lead) is None:
            continue
        shape = list(state)
        shape.insert(recurrence.axis, driven)

        def like_noise(late: Variable, noise: Variable = noise) -> Variable:
            return pt.moveaxis(late, 0, recurrence.axis).reshape(noise.type.shape)

        series = _like(noise, inspector)
        new = pt.moveaxis(series.reshape(shape), recurrence.axis, 0)
        new = pt.concatenate([recurrence.lead(lead), new]) if lead else new
        step = like_noise(recurrence.step(new)[lead:])
        scale = pytensor.grad(step.sum(), noise, disconnected_inputs="ignore")
        step, scale = inspector.tidy([step, scale], {})
        silence = {noise: pt.constant(np.zeros(noise.type.shape, dtype=noise.dtype))}
        still, quiet = inspector.tidy([step, new], silence)
        is_linear = inspector.roots(scale).isdisjoint([noise, series])
        if is_linear and _adds_noise(inspector, noise, scale, step - still, new - quiet):
            factors = list(_factors(scale))
            replaced = [
                reduce(pt.true_div, factors, series - still),
                pt.moveaxis(quiet, 0, recurrence.axis),
            ]
            replaced = inspector.tidy([x.astype(noise.dtype) for x in replaced], {})
            log_scales = -sum(pt.log(abs(x)) for x in factors)
            pairs = dict(zip([noise, output], replaced, strict=True))
            return Inversion(series, pairs, like_noise(whole[lead:]), log_scales)
    return None


def _is_mixing(node: Apply, inspector: Inspector) -> bool:
    """Whether a small sampled matrix multiplies a long one, as it does correlated noise."""
    if operation(node.outputs[0]) is not ops.Dot or not all(map(inspector.roots, node.inputs)):
        return False
    shape = inspector.shape(node.out)
    return len(shape) == 2 and min(shape) < _SHORTEST <= max(shape)


def _unmixed(
    output: Variable, noises: Collection[Variable], inspector: Inspector
) -> Inversion | None:
    """Noise times a Cholesky factor stands for the noise, and its series can then stand for it."""
    left, right = output.owner.inputs
    own, matrix = sorted([left, right], key=inspector.size, reverse=True)
    is_turned = operation(own) is ops.DimShuffle
    noise, (order, other) = own.owner.inputs[0] if is_turned else own, inspector.shape(matrix)
    if noise not in noises or noise.ndim != 2 or order != other or noise in inspector.roots(matrix):
        return None
    values = np.array([evaluate([matrix], x)[0] for x in _probes(inspector, [matrix])])
    is_lower = not np.triu(values, 1).any()
    if (not is_lower and np.tril(values, -1).any()) or values.diagonal(0, 1, 2).min() <= 0:
        return None
    series, turn = _like(noise, inspector), pt.transpose if is_turned else pt.as_tensor
    steps, inverse = turn(series), pt.linalg.solve_triangular(matrix, np.eye(order), lower=is_lower)
    found = turn(steps @ inverse if own is left else inverse @ steps)
    graphs = inspector.tidy([x.astype(noise.dtype) for x in (found, steps)], {})
    replaced = dict(zip([noise, output], graphs, strict=True))
    return Inversion(series, replaced, turn(output), -pt.log(abs(pt.diagonal(matrix))).mean())


def _like(noise: Variable, inspector: Inspector) -> Variable:
    series = noise.type(noise.name)
    inspector.point[series] = np.zeros(noise.type.shape, dtype=noise.dtype)
    return series


def _probes(inspector: Inspector, graphs: list[Variable]) -> Iterator[dict[Variable, np.ndarray]]:
    """Random values, near the initial point, of all that `graphs` take."""
    rng = np.random.default_rng(0)
    roots = sorted(frozenset().union(*map(inspector.roots, graphs)), key=str)
    for _ in range(_PROBES):
        point = {x: inspector.point[x] for x in roots}
        for x in (x for x in roots if x.dtype.startswith("float")):
            point[x] = np.asarray(point[x] + rng.uniform(-1, 1, point[x].shape), dtype=x.dtype)
        yield point


def _adds_noise(
    inspector: Inspector, noise: Variable, scale: Variable, added: Variable, early: Variable
) -> bool:
    """Whether linear maps are the diagonal `scale`, which keeps its sign, and zero."""
    signs = set()
    for point in _probes(inspector, [added, early, noise]):
        scales, found, wrong = evaluate([scale, added, early], point)
        slack = np.sqrt(np.finfo(found.dtype).eps) * abs(found).max()
        if (
            np.any(wrong)
            or not np.all(scales)
            or not np.allclose(found, scales * point[noise], 0, slack)
        ):
            return False
        signs.add(np.sign(scales).tobytes())
    return len(signs) == 1


def _factors(product: Variable) -> Iterator[Variable]:
    """Apart, so that a single scale stays a single number."""
    if operation(product) is ops.Mul:
        for operand in product.owner.inputs:
            yield from _factors(operand)
    elif operation(product) is ops.Alloc:
        yield from _factors(product.owner.inputs[0])
    else:
        yield product


def _recurrence(output: Variable, inspector: Inspector) -> _Recurrence | None:
    node = output.owner
    if operation(output) is ops.CumOp and node.op.mode == "add":
        steps = pt.moveaxis(node.inputs[0], node.op.axis, 0)
        return _Recurrence(
            node.op.axis,
            lambda count: pt.stack(list(accumulate(steps[k] for k in range(count)))),
            lambda series: steps + pt.concatenate([0 * steps[:1], series[:-1]]),
        )
    if operation(output) is ops.Dot:
        return _by_fixed_factor(node, inspector)
    if operation(output) is not ops.Scan or not (scan := scan_step(output)):
        return None
    memory = inspector.shape(scan.initial)[0]
    count = inspector.shape(output)[0] - memory

    def step(series: Variable) -> Variable:
        earlier = {
            x: (series if trace is output else disconnected_grad(trace))[first : first + count]
            for x, (trace, first) in scan.taps.items()
        }
        sequences = {x: outer[:count] for x, outer in scan.sequences.items()}
        later = vectorize_graph(scan.output, earlier | sequences | scan.constants)
        return pt.concatenate([scan.initial, later])

    return _Recurrence(0, lambda count: scan.initial[:count] if count <= memory else None, step)


def _by_fixed_factor(node: Apply, inspector: Inspector) -> _Recurrence | None:
    """A product with a Cholesky factor whose inverse is sparse, as a pedigree's is."""
    on_right = bool(inspector.roots(node.inputs[0]))
    noise, fixed = node.inputs if on_right else node.inputs[::-1]
    factor = np.asarray(constant(fixed).T if on_right else constant(fixed), dtype=float)
    if np.triu(factor, 1).any() or not np.all(factor.diagonal() > 0):
        return None
    inverse = solve_triangular(factor, np.eye(len(factor)), lower=True) * factor.diagonal()[:, None]
    weights = np.tril(-inverse * (abs(inverse) > ROUNDING), -1)
    if np.mean(weights != 0) > DENSE_SHARE / 4:
        return None
    noise = factor.diagonal() * (noise if on_right else noise.T)
    axis = on_right * (noise.ndim - 1)
    return _Recurrence(axis, lambda _: None, lambda x: (noise + sparse_times(weights, x.T)).T)


def candidates(graphs: Sequence[Variable], inspector: Inspector) -> list[Variable]:
    """The outputs that are worth trying, inputs first. Of a scan's, only those in use."""
    nodes = list(toposort(graphs))
    found, used = [x for x in nodes if _may_recur(x, inspector)], {*graphs}
    if found:
        used.update(x for node in nodes for x in node.inputs)
        steps = [x for y in found if operation(y.outputs[0]) is not ops.Dot for x in y.inputs]
        found = [x for x in toposort(steps) if _is_mixing(x, inspector)] + found
    # A level comes before its slope, which then no longer hides behind the scan.
    return [
        x
        for node in found
        for x in sorted(node.outputs, key=_inner_size, reverse=True)
        if x in used
    ]


def _inner_size(output: Variable) -> int:
    step = scan_step(output) if operation(output) is ops.Scan else None
    return len(step.taps.keys() & ancestors([step.output])) if step else 0


def _may_recur(node: Apply, inspector: Inspector) -> bool:
    if (kind := operation(node.outputs[0])) is ops.Dot and node.out.ndim <= 2:
        fixed = [x.type.shape for x in node.inputs if not inspector.roots(x) and x.ndim == 2]
        return len(fixed) == 1 and fixed[0][0] == fixed[0][1] and (fixed[0][0] or 0) > SMALL_ORDER
    return kind in (ops.CumOp, ops.Scan)
