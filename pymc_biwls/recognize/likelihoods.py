"""Read an observed variable or a Potential as a family, its predictors and its outcomes."""

from collections.abc import Callable

import numpy as np
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from pymc_biwls.compat import ops
from pymc_biwls.evaluation import constant, operation
from pymc_biwls.families.base import SPELLINGS
from pymc_biwls.recognize.classes import read_classes
from pymc_biwls.recognize.coordinates import Coordinates
from pymc_biwls.recognize.forms import Reading
from pymc_biwls.recognize.inspection import first_operation
from pymc_biwls.recognize.linear import LinearReader, NotLinear, ProductOfCoefficients
from pymc_biwls.recognize.links import affine_form
from pymc_biwls.recognize.model_graph import ModelGraph
from pymc_biwls.recognize.own_density import read_own_density
from pymc_biwls.recognize.quantities import Quantities


class ShapeVaries(NotLinear):
    """The shape of an array depends on a variable's value. The message names the variable."""


def read_likelihood(
    name: str, graph: ModelGraph, coordinates: Coordinates, quantities: Quantities
) -> list[Reading]:
    """Raises `NotLinear`, naming the operation, if the term is not a regression."""
    (term,) = coordinates.rewrite([graph.terms[name]])
    if name not in graph.observed:
        term = summands(term, graph)
    shape = graph.inspector.shape(term)
    reader = LinearReader(graph.inspector, coordinates, quantities, max(shape, default=1))
    _refuse_varying_shapes(reader, term)
    if jump := first_operation([term], ops.JUMPS, reader.is_sampled):
        raise NotLinear(jump)
    kind, parameters = graph.distributions.get(name, ("Potential", []))
    if kind == "Mixture":
        raise NotLinear("Mixture")
    parameters = coordinates.rewrite(parameters)
    is_data = parameters and not graph.inspector.roots(outcome := graph.observed[name])
    if is_data and kind.startswith("hurdle_"):
        if readings := _read_hurdle(reader, kind, parameters, constant(outcome), shape):
            return readings
    elif is_data and (found := _read_built_in(reader, kind, parameters, constant(outcome), shape)):
        return [found]

    def varies_by_row(variable: Variable) -> bool:
        return reader.is_sampled(variable) and graph.inspector.size(variable) > 1

    if step := _step_or_wave(parameters, varies_by_row):
        raise NotLinear(step)
    title = kind.title().replace("_", "") if kind.islower() else kind
    readings = read_own_density(title, reader, term)
    if any(reading.family.has_valleys for reading in readings):
        fold = first_operation(parameters, ops.FOLDS, varies_by_row)
        if fold := fold or first_operation([term], ops.WAVES, reader.is_sampled):
            raise NotLinear(fold)
    return readings


def _refuse_varying_shapes(reader: LinearReader, term: Variable) -> None:
    for variable in ancestors([term]):
        if variable.owner and reader.is_sampled(variable):
            for array in (variable, *variable.owner.inputs):
                if setters := reader.inspector.shape_setters(array):
                    raise ShapeVaries(min(setter.name for setter in setters))


def _step_or_wave(parameters: list[Variable], among: Callable[[Variable], bool]) -> type | None:
    """A parameter that jumps or oscillates from row to row belongs to no regression.

    A switch between formulas in the quantity that it tests, as in a floor or a hinge, is let be.
    """
    for variable in ancestors(parameters):
        for position, operand in enumerate(variable.owner.inputs if variable.owner else ()):
            if operation(operand) in ops.COMPARISONS and among(operand):
                is_choice = operation(variable) is ops.Switch and position == 0
                compared = {x for x in operand.owner.inputs if among(x)}
                if not (is_choice and compared & set(ancestors(variable.owner.inputs[1:]))):
                    return operation(operand)
    return first_operation(parameters, ops.WAVES, among)


def summands(potential: Variable, graph: ModelGraph) -> Variable:
    """The array whose sum is a Potential, however the user summed and weighted it."""
    kind, roots = operation(potential), graph.inspector.roots
    if not potential.owner or graph.inspector.size(potential) > 1 and kind is not ops.Sum:
        return potential
    inputs = potential.owner.inputs
    if kind is ops.Sum or (kind is ops.DimShuffle and graph.inspector.size(inputs[0]) == 1):
        return summands(inputs[0], graph)
    if kind is ops.Dot:
        return inputs[0].ravel() * inputs[1].ravel()
    varying = [x for x in inputs if roots(x)]
    is_scaling = kind in (ops.Mul, ops.Neg) or (kind is ops.TrueDiv and not roots(inputs[1]))
    if is_scaling and len(varying) == 1:
        return potential.owner.op(*(summands(x, graph) if roots(x) else x for x in inputs))
    return potential


def _read_hurdle(
    reader: LinearReader,
    kind: str,
    parameters: list[Variable],
    observed: np.ndarray,
    shape: tuple[int, ...],
) -> list[Reading]:
    """Two regressions: of the outcomes that are not zero, and of whether each is."""
    (psi, *rest), rows = parameters, np.flatnonzero(np.broadcast_to(observed, shape))
    if not len(rows) or not any(map(reader.inspector.roots, rest)):
        return []
    readings = [_read_built_in(reader, kind.removeprefix("hurdle_"), rest, observed, shape, rows)]
    if readings[0] and reader.inspector.roots(psi):
        readings.append(_read_built_in(reader, "bernoulli", [psi], observed != 0, shape))
    return [x for x in readings if x] if all(readings) else []


def _read_built_in(
    reader: LinearReader,
    kind: str,
    parameters: list[Variable],
    observed: np.ndarray,
    shape: tuple[int, ...],
    rows: np.ndarray | None = None,
) -> Reading | None:
    if kind in ("categorical", "multinomial"):
        try:
            return read_classes(reader, parameters[-1], observed, kind == "multinomial")
        except ProductOfCoefficients:
            raise
        except NotLinear:
            return None
    # Leaves can stand for any link of a small parameter, so every link is first tried without.
    for allow_leaves in (False, True):
        for family, predictors, data_count in SPELLINGS.get(kind, []):
            data, rest = parameters[:data_count], parameters[data_count:]
            if any(map(reader.inspector.roots, data)):
                continue
            try:
                graphs = predictors(*(x.astype("float64") for x in rest))
                forms = [affine_form(reader, x, allow_leaves).broadcast(shape) for x in graphs]
            except ProductOfCoefficients:
                raise
            except NotLinear:
                continue
            outcomes = [np.broadcast_to(x, shape).ravel() for x in (observed, *map(constant, data))]
            if rows is not None:
                forms, outcomes = [x.take(rows) for x in forms], [y[rows] for y in outcomes]
            return Reading(family, forms, family.statistics(*outcomes))
    return None
