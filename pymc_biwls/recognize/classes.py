"""Read the class probabilities of a Categorical or Multinomial: a softmax, or a cumulative link."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate, product

import numpy as np
import pytensor.tensor as pt
from pymc import OrderedProbit
from pytensor.graph.basic import Constant, Variable
from pytensor.graph.traversal import ancestors

from pymc_biwls.compat import ops
from pymc_biwls.evaluation import operation
from pymc_biwls.families.base import Family
from pymc_biwls.families.categorical import MOST_BOUNDED, ORDINAL, SOFTMAX
from pymc_biwls.families.special import LINKS
from pymc_biwls.recognize.algebra import Algebra, Unproved
from pymc_biwls.recognize.forms import Form, Reading, total
from pymc_biwls.recognize.linear import LinearReader, NotLinear, is_gather, rearranged
from pymc_biwls.recognize.pointwise import Pointwise


def read_classes(
    reader: LinearReader, p: Variable, observed: np.ndarray, is_counts: bool
) -> Reading:
    """The family, predictors and outcomes for class numbers, or for counts on the last axis."""
    classes = reader.inspector.shape(p)[-1]
    gathers = []
    while p.owner and is_gather(p.owner, reader.inspector):
        gathers.append(p.owner)
        p = p.owner.inputs[0]
    index = np.arange(reader.inspector.size(p)).reshape(reader.inspector.shape(p))
    for node in reversed(gathers):
        index = rearranged(node, index)
    shape = np.broadcast_shapes(index.shape, observed.shape if is_counts else (*observed.shape, 1))
    index = np.broadcast_to(index, shape).reshape(-1, classes)
    source_row = index[:, 0] // classes
    is_by_row = (index == source_row[:, None] * classes + np.arange(classes)).all()
    if not is_by_row or reader.inspector.shape(p)[-1:] != (classes,):
        raise NotLinear(operation(gathers[0].out))
    if is_counts:
        counts = np.broadcast_to(observed, shape).reshape(-1, classes)
    else:
        counts = np.broadcast_to(observed, shape[:-1]).reshape(-1, 1) == np.arange(classes)

    if (logits := _softmax_input(p)) is not None:
        form = reader.form(logits)
        family = SOFTMAX if classes <= MOST_BOUNDED else replace(SOFTMAX, envelope=None)
        return Reading(family, [form.take(column) for column in index.T], list(counts.T))

    family, cuts, is_parallel = _cumulative_link(reader, p, classes)
    # Cut points must be in order around every class, observed or not. A row with a count of zero
    # sees to that, and one such row for each class is enough if all rows share the cut points.
    needed = counts > 0
    needed[slice(1 if is_parallel else None), 1:-1] |= ~(is_parallel & needed[:, 1:-1].any(axis=0))
    row, outcome = np.nonzero(needed)
    first_cut = source_row[row] * (classes - 1)
    upper = cuts.take(first_cut + np.minimum(outcome, classes - 2))
    lower = cuts.take(first_cut + np.maximum(outcome - 1, 0))
    position = (outcome == classes - 1).astype(float) - (outcome == 0)
    width = total([upper, lower.scaled(-1)])
    return Reading(family, [upper, width], [position, counts[row, outcome]], row)


def _softmax_input(p: Variable) -> Variable | None:
    """The x in `softmax(x)` or `exp(x) / exp(x).sum(-1, keepdims=True)`."""
    last = p.ndim - 1
    if operation(p) is ops.Softmax:
        axes = np.atleast_1d(range(p.ndim) if p.owner.op.axis is None else p.owner.op.axis)
        return p.owner.inputs[0] if list(axes % p.ndim) == [last] else None
    if operation(p) is ops.TrueDiv:
        odds, divisor = p.owner.inputs
        if operation(odds) is ops.Exp and operation(divisor) is ops.DimShuffle:
            (summed,) = divisor.owner.inputs
            is_sum = operation(summed) is ops.Sum and summed.owner.inputs[0] is odds
            is_by_row = list(divisor.owner.op.new_order) == [*range(last), "x"]
            if is_sum and is_by_row and (not last or summed.owner.op.axis == (last,)):
                return odds.owner.inputs[0]
    return None


def _cumulative_link(reader: LinearReader, p: Variable, classes: int) -> tuple[Family, Form, bool]:
    """The family, the form of cut points minus predictor, and whether rows share cut points."""
    inspector = reader.inspector
    shape = (*inspector.shape(p)[:-1], classes - 1)
    for cuts in ancestors([p]):
        if operation(cuts) in (ops.Add, ops.Sub) and inspector.shape(cuts) == shape:
            found = reader.has_form(cuts) and (
                _as_ordered_probit(reader, p, cuts) or _by_algebra(reader, p, cuts)
            )
            if found:
                parts = map(inspector.shape, cuts.owner.inputs)
                return *found, all(part[-1] == 1 or np.prod(part[:-1]) == 1 for part in parts)
    raise NotLinear(operation(p))


def _by_algebra(reader: LinearReader, p: Variable, cuts: Variable) -> tuple[Family, Form] | None:
    """The link under which `cuts`, times one number, give the cumulative sums of `p`."""
    classes = reader.inspector.shape(p)[-1]
    rows = np.arange(reader.inspector.size(p) // classes)
    row = Pointwise(reader, lambda variable: variable is cuts)
    try:
        *sums, whole = accumulate(row.scalar(p, rows * classes + k) for k in range(classes))
    except NotLinear:
        return None
    own_cuts = [row.scalar(cuts, rows * (classes - 1) + k) for k in range(classes - 1)]
    algebra = Algebra(row.sources, row.data)

    def slope(output: Variable, unknown: Variable | None) -> float:
        offset, slopes = algebra.affine(output)
        found = slopes.pop(unknown, np.zeros(()))
        if offset.any() or slopes or found.ndim:
            raise Unproved
        return float(found)

    for name, (link, _) in LINKS.items():
        try:
            slopes = {slope(link(x), cut) for x, cut in zip(sums, own_cuts, strict=True)}
            if len(slopes) == 1 and not slope(whole - 1, None):
                return ORDINAL[name], reader.form(cuts).scaled(slopes.pop())
        except Unproved:
            continue
    return None


def _as_ordered_probit(
    reader: LinearReader, p: Variable, cuts: Variable
) -> tuple[Family, Form] | None:
    """PyMC picks among formulas by sign, so its ordered probit is known by building it again."""
    if operation(p) is not ops.Exp or operation(cuts) is not ops.Sub:
        return None
    quotients = [x.owner for x in ancestors([p], blockers=[cuts]) if operation(x) is ops.TrueDiv]
    divisors = [x.inputs[1] for x in quotients if operation(x.inputs[0]) is ops.Sub]
    sigmas = list(dict.fromkeys(x for divisor in divisors for x in _unexpanded(divisor)))
    # A Python number takes its dtype from each place where it is used, as the default of 1 does.
    sigmas += [x.data.item() for x in sigmas if isinstance(x, Constant) and not x.ndim]
    etas, cutpoints = (list(_unexpanded(x)) for x in cuts.owner.inputs)
    for sigma, eta, cutpoint in product(sigmas[::-1], etas[:-1], cutpoints):
        if max(eta.ndim + 1, cutpoint.ndim) != p.ndim or getattr(sigma, "ndim", 0) >= p.ndim:
            continue
        if reader.inspector.tidy([OrderedProbit.compute_p(eta, cutpoint, sigma)], {})[0] is p:
            return ORDINAL["probit"], reader.form(-cuts / pt.shape_padright(sigma))
    return None


def _unexpanded(variable: Variable) -> Iterator[Variable]:
    """What `variable` was before each time that it gained axes, and then itself."""
    if operation(variable) is ops.DimShuffle:
        yield from _unexpanded(variable.owner.inputs[0])
    yield variable
