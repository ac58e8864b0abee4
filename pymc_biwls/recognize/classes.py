"""Read the class probabilities of a Categorical or Multinomial: a softmax, or a cumulative link."""

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from pymc_biwls.families.base import Family
from pymc_biwls.families.categorical import ORDINAL, SOFTMAX
from pymc_biwls.families.special import LINKS
from pymc_biwls.native.interpreter import evaluate, operation
from pymc_biwls.recognize.forms import Form, total
from pymc_biwls.recognize.linear import GATHERS, LinearReader, NotLinear, rearranged
from pymc_biwls.recognize.links import ANALYTIC, snapped

# PyMC's ordered probit picks between equal formulas by the sign of its argument.
_IN_CUMULATIVE_LINKS = ANALYTIC | GATHERS | {"Join", "Switch", "EQ", "LT", "GT", "MakeVector"}


def read_classes(
    reader: LinearReader, p: Variable, observed: np.ndarray, is_counts: bool
) -> tuple[Family, list[Form], list[np.ndarray]]:
    """The family, predictors and outcomes for class numbers, or for counts on the last axis."""
    classes = reader.graphs.shape(p)[-1]
    gathers = []
    while operation(p) in GATHERS and not any(map(reader.graphs.roots, p.owner.inputs[1:])):
        gathers.append(p.owner)
        p = p.owner.inputs[0]
    index = np.arange(reader.graphs.size(p)).reshape(reader.graphs.shape(p))
    for node in reversed(gathers):
        index = rearranged(node, index)
    shape = np.broadcast_shapes(index.shape, observed.shape if is_counts else (*observed.shape, 1))
    index = np.broadcast_to(index, shape).reshape(-1, classes)
    source_row = index[:, 0] // classes
    if (index != source_row[:, None] * classes + np.arange(classes)).any():
        raise NotLinear(operation(gathers[0].out))
    if is_counts:
        counts = np.broadcast_to(observed, shape).reshape(-1, classes)
    else:
        counts = np.broadcast_to(observed, shape[:-1]).reshape(-1, 1) == np.arange(classes)

    if (logits := _softmax_input(reader, p)) is not None:
        form = reader.form(logits)
        return SOFTMAX, [form.take(column) for column in index.T], list(counts.T)

    family, cuts, is_parallel = _cumulative_link(reader, p, classes)
    # Cut points must be in order around every class, observed or not. A row with a count of zero
    # sees to that, and one such row for each class is enough if all rows share the cut points.
    needed = counts > 0
    needed[slice(1 if is_parallel else None), 1:-1] = True
    row, outcome = np.nonzero(needed)
    first_cut = source_row[row] * (classes - 1)
    upper = cuts.take(first_cut + np.minimum(outcome, classes - 2))
    lower = cuts.take(first_cut + np.maximum(outcome - 1, 0))
    position = (outcome == classes - 1).astype(float) - (outcome == 0)
    return family, [upper, total([upper, lower.scaled(-1)])], [position, counts[row, outcome]]


def _softmax_input(reader: LinearReader, p: Variable) -> Variable | None:
    """The x in `softmax(x)` or `exp(x) / exp(x).sum(-1, keepdims=True)`."""
    last = p.ndim - 1
    if operation(p) == "Softmax":
        axes = np.atleast_1d(range(p.ndim) if p.owner.op.axis is None else p.owner.op.axis)
        return p.owner.inputs[0] if list(axes % p.ndim) == [last] else None
    if operation(p) == "TrueDiv":
        odds, divisor = p.owner.inputs
        if operation(odds) == "Exp" and operation(divisor) == "DimShuffle":
            (summed,) = divisor.owner.inputs
            is_sum = operation(summed) == "Sum" and summed.owner.inputs[0] is odds
            is_by_row = list(divisor.owner.op.new_order) == [*range(last), "x"]
            if is_sum and is_by_row and (not last or summed.owner.op.axis == (last,)):
                return odds.owner.inputs[0]
    return None


def _cumulative_link(reader: LinearReader, p: Variable, classes: int) -> tuple[Family, Form, bool]:
    """The family, the form of cut points minus predictor, and whether rows share cut points."""
    graphs = reader.graphs
    shape = (*graphs.shape(p)[:-1], classes - 1)
    for candidate in ancestors([p]):
        if operation(candidate) not in ("Add", "Sub") or graphs.shape(candidate) != shape:
            continue
        between = list(ancestors([p], blockers=[candidate]))
        if any(x in graphs.point for x in between) or not reader.has_form(candidate):
            continue
        for variable in between:
            name = operation(variable)
            if (
                variable is not candidate
                and graphs.roots(variable)
                and name not in _IN_CUMULATIVE_LINKS
            ):
                raise NotLinear(name)
        if found := _probe(p, candidate, shape):
            parts = map(graphs.shape, candidate.owner.inputs)
            is_parallel = all(part[-1] == 1 or np.prod(part[:-1]) == 1 for part in parts)
            return found[0], reader.form(candidate).scaled(found[1]), is_parallel
    raise NotLinear(operation(p))


def _probe(p: Variable, cuts: Variable, shape: tuple[int, ...]) -> tuple[Family, np.ndarray] | None:
    """The link under which `cuts`, times one number, give the cumulative sums of `p`."""
    rng = np.random.default_rng(0)
    repeats = 1 + 64 // int(np.prod(shape))
    probes = np.sort(rng.uniform(-2, 2, (repeats, *shape)), axis=-1)
    cumulative = pt.tensor(dtype="float64", shape=(None,) * probes.ndim)
    for sign in (1, -1):
        results = [evaluate([p], {cuts: sign * probe})[0] for probe in probes]
        sums = np.cumsum(results, axis=-1, dtype=float)[..., :-1]
        for name, (link, _) in LINKS.items():
            (linked,) = evaluate([link(cumulative)], {cumulative: sums})
            slope = np.median(linked / probes)
            if slope > 0 and np.allclose(linked, slope * probes, rtol=0, atol=1e-6):
                return ORDINAL[name], sign * snapped(slope)
    return None
