"""Read an observed variable or a Potential as a family, its predictors and its outcomes."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from pymc_biwls.families.base import SPELLINGS, Family
from pymc_biwls.families.generic import generic_family
from pymc_biwls.native.interpreter import evaluate, operation
from pymc_biwls.recognize.classes import read_classes
from pymc_biwls.recognize.coordinates import Coordinates
from pymc_biwls.recognize.forms import Form
from pymc_biwls.recognize.graphs import constant, first_operation
from pymc_biwls.recognize.linear import GATHERS, LinearReader, NotLinear, ProductOfCoefficients
from pymc_biwls.recognize.links import affine_form, is_sum_of_terms
from pymc_biwls.recognize.model_graph import ModelGraph
from pymc_biwls.recognize.pointwise import Pointwise
from pymc_biwls.recognize.quantities import Quantities

_JUMPS = {"Floor", "Ceil", "Trunc", "RoundHalfToEven", "RoundHalfAwayFromZero", "IntDiv", "Mod"}
_JUMPS |= {"Argmax", "ArgSortOp", "SearchsortedOp"}
_COMPARISONS = {"LT", "LE", "GT", "GE"}
_WAVES = {"Sin", "Cos", "Tan"}
_FOLDS = {"Sqr", "Abs", "Pow", "Cosh"}


class Reading(NamedTuple):
    """A likelihood, with one element for each row in every predictor and outcome."""

    family: Family
    predictors: list[Form]
    outcomes: Sequence[np.ndarray]


def read_likelihood(
    name: str, graph: ModelGraph, coordinates: Coordinates, quantities: Quantities
) -> Reading:
    """Raises `NotLinear`, naming the operation, if the term is not a regression."""
    (term,) = coordinates.rewrite([graph.terms[name]])
    if name not in graph.observed:
        term = summands(term, graph)
    shape = graph.graphs.shape(term)
    reader = LinearReader(graph.graphs, coordinates, quantities, max(shape, default=1))

    def is_sampled(variable: Variable) -> bool:
        return not reader.sampled.isdisjoint(graph.graphs.roots(variable))

    if jump := first_operation([term], _JUMPS, is_sampled):
        raise NotLinear(jump)
    if name not in graph.observed:
        return _read_generic("Potential", reader, term, shape)

    kind, parameters = graph.distributions[name]
    parameters, observed = coordinates.rewrite(parameters), constant(graph.observed[name])
    if kind in ("categorical", "multinomial"):
        return Reading(*read_classes(reader, parameters[-1], observed, kind == "multinomial"))
    if reading := _read_built_in(reader, kind, parameters, observed, shape):
        return reading
    if kind == "Mixture":
        raise NotLinear("Mixture")
    _refuse_lookalikes(reader, parameters, is_sampled)
    (term,) = coordinates.rewrite([graph.row_term(name)])
    return _read_generic(
        kind.title().replace("_", "") if kind.islower() else kind, reader, term, shape
    )


def summands(potential: Variable, graph: ModelGraph) -> Variable:
    """The array whose sum is a Potential, however the user summed and weighted it."""
    name, roots = operation(potential), graph.graphs.roots
    if not potential.owner or graph.graphs.size(potential) > 1 and name != "Sum":
        return potential
    inputs = potential.owner.inputs
    if name == "Sum" or (name == "DimShuffle" and graph.graphs.size(inputs[0]) == 1):
        return summands(inputs[0], graph)
    if name == "Dot":
        return inputs[0].ravel() * inputs[1].ravel()
    varying = [x for x in inputs if roots(x)]
    is_scaling = name in ("Mul", "Neg") or (name == "TrueDiv" and not roots(inputs[1]))
    if is_scaling and len(varying) == 1:
        return potential.owner.op(*(summands(x, graph) if roots(x) else x for x in inputs))
    return potential


def _read_built_in(
    reader: LinearReader,
    kind: str,
    parameters: list[Variable],
    observed: np.ndarray,
    shape: tuple[int, ...],
) -> Reading | None:
    # Leaves can stand for any link of a small parameter, so every link is first tried without.
    for allow_leaves in (False, True):
        for family, predictors, data_count in SPELLINGS.get(kind, []):
            data, rest = parameters[:data_count], parameters[data_count:]
            if any(map(reader.graphs.roots, data)):
                continue
            try:
                graphs = predictors(*(x.astype("float64") for x in rest))
                forms = [_predictor(reader, x, allow_leaves).broadcast(shape) for x in graphs]
            except ProductOfCoefficients:
                raise
            except NotLinear:
                continue
            outcomes = [np.broadcast_to(x, shape).ravel() for x in (observed, *map(constant, data))]
            return Reading(family, forms, family.statistics(*outcomes))
    return None


def _predictor(reader: LinearReader, variable: Variable, allow_leaves: bool) -> Form:
    try:
        return affine_form(reader, variable, with_leaves=False)
    except NotLinear:
        if not allow_leaves:
            raise
    return affine_form(reader, variable, with_leaves=True)


def _refuse_lookalikes(
    reader: LinearReader, parameters: list[Variable], is_sampled: Callable[[Variable], bool]
) -> None:
    """A parameter that jumps or oscillates from row to row belongs to no regression."""

    def varies_by_row(variable: Variable) -> bool:
        return is_sampled(variable) and reader.graphs.size(variable) > 1

    if found := first_operation(parameters, _COMPARISONS | _WAVES, varies_by_row):
        raise NotLinear(found)


def _is_generic_predictor(reader: LinearReader, variable: Variable) -> bool:
    """Go below shifts and scalings, so that each predictor is met once, in its plainest form."""
    name = operation(variable)
    if name in GATHERS:
        return reader.graphs.size(variable) > 1 and reader.has_form(variable)
    if name == "Mul":
        reader.has_form(variable)  # raises for a product of coefficients
    return is_sum_of_terms(reader, variable)


def _read_generic(
    name: str, reader: LinearReader, term: Variable, shape: tuple[int, ...]
) -> Reading:
    row = Pointwise(reader, term, partial(_is_generic_predictor, reader))
    used = set(ancestors([row.output]))
    forms = {x: form for x, form in row.forms.items() if x in used}
    data = {x: column for x, column in row.data.items() if x in used}
    try:
        predictors = [form.broadcast(shape) for form in forms.values()]
        outcomes = [np.broadcast_to(column, shape).ravel() for column in data.values()]
    except ValueError as error:
        raise NotLinear("a parameter check that is not row by row") from error
    if not forms:
        raise NotLinear(operation(term))
    if not _has_one_peak(row.output, list(forms), dict(zip(data, outcomes, strict=True))):
        raise NotLinear(first_operation([row.output], _WAVES | _FOLDS) or operation(term))
    family = generic_family(name, row.output.astype("float64"), list(forms), list(data))
    return Reading(family, predictors, outcomes)


def _has_one_peak(log_density: Variable, predictors: list[Variable], data: dict) -> bool:
    """Whether no row, among a sample, has a valley in any one predictor."""
    grid = np.linspace(-4, 4, 41)[:, None] + 0.013
    given = {x: column[:: len(column) // 100 + 1].astype(float) for x, column in data.items()}
    for predictor in predictors:
        others = dict.fromkeys(predictors, np.array(0.3))
        (heights,) = evaluate([pt.as_tensor(log_density)], given | others | {predictor: grid})
        # Far below its peak, a log density that is not stabilised is rounding error.
        heights = np.where(
            heights > np.nanmax(heights, axis=0, initial=-np.inf) - 20, heights, -np.inf
        )
        rim = np.minimum(np.maximum.accumulate(heights), np.maximum.accumulate(heights[::-1])[::-1])
        if (np.isfinite(heights) & (heights < rim - 1e-3)).any():
            return False
    return True
