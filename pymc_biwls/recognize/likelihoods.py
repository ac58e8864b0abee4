"""Read an observed variable or a Potential as a family, its predictors and its outcomes."""

from functools import partial

import numpy as np
import pytensor
from pytensor.gradient import NullTypeGradError
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from pymc_biwls.compat import ops
from pymc_biwls.evaluation import constant, operation
from pymc_biwls.families.base import SPELLINGS
from pymc_biwls.recognize.classes import read_classes
from pymc_biwls.recognize.coordinates import Coordinates
from pymc_biwls.recognize.forms import Reading
from pymc_biwls.recognize.inspection import first_operation
from pymc_biwls.recognize.linear import LinearReader, NotLinear
from pymc_biwls.recognize.links import affine_form
from pymc_biwls.recognize.model_graph import ModelGraph
from pymc_biwls.recognize.own_density import read_own_density
from pymc_biwls.recognize.quantities import Quantities

_JUMPING = "the likelihood jumps"
_PEAKED = "the posterior may have more peaks than any search finds"


class Unsuitable(Exception):
    """No gradient sampler can be trusted on the term. The message says why."""


def read_likelihood(
    name: str, graph: ModelGraph, coordinates: Coordinates, quantities: Quantities
) -> list[Reading]:
    """Raises `NotLinear`, naming the operation, if the term is not computed row by row."""
    (term,) = coordinates.rewrite([graph.terms[name]])
    if name not in graph.observed:
        term = summands(term, graph)
    shape = graph.inspector.shape(term)
    reader = LinearReader(graph.inspector, coordinates, quantities, max(shape, default=1))
    kind, parameters = graph.distributions.get(name, ("Potential", []))
    _refuse_varying_shapes(name, reader, term)
    if jump := first_operation([term], ops.JUMPS, reader.is_sampled):
        raise _passing_through(name, jump, _JUMPING)
    if kind == "Mixture":
        raise Unsuitable(f"'{name}' is a Mixture, whose components can swap: {_PEAKED}.")
    parameters = coordinates.rewrite(parameters)
    is_data = parameters and not graph.inspector.roots(outcome := graph.observed[name])
    if is_data and kind.startswith("hurdle_"):
        if readings := _read_hurdle(reader, kind, parameters, constant(outcome), shape):
            return readings
    elif is_data and (found := _read_built_in(reader, kind, parameters, constant(outcome), shape)):
        return [found]

    _refuse_steps_and_waves(name, reader, parameters)
    title = kind.title().replace("_", "") if kind.islower() else kind
    try:
        readings = read_own_density(title, reader, term)
    except NotLinear:
        _refuse_without_gradient(name, reader, term)
        raise
    if any(reading.family.has_valleys for reading in readings):
        if wave := first_operation([term] * (not parameters), ops.WAVES, reader.is_sampled):
            raise _passing_through(name, wave, _PEAKED)
        if fold := first_operation(parameters, ops.FOLDS, partial(_is_mirrored, reader)):
            raise _passing_through(name, fold, "each sign of them fits equally well")
    return readings


def _passing_through(name: str, kind: type, effect: str) -> Unsuitable:
    return Unsuitable(f"The coefficients of '{name}' pass through {kind.__name__}, so {effect}.")


def _refuse_varying_shapes(name: str, reader: LinearReader, term: Variable) -> None:
    for variable in ancestors([term]):
        if variable.owner and reader.is_sampled(variable):
            for array in (variable, *variable.owner.inputs):
                if setters := reader.inspector.shape_setters(array):
                    raise Unsuitable(
                        f"The shape of an array in '{name}' depends on the value of "
                        f"'{min(setter.name for setter in setters)}'. Keep every row and choose "
                        "with a switch, as in pm.math.switch(np.arange(n) < k, left, right)."
                    )


def _refuse_without_gradient(name: str, reader: LinearReader, term: Variable) -> None:
    try:
        pytensor.grad(term.sum(), list(reader.sampled), disconnected_inputs="ignore")
    except (NotImplementedError, NullTypeGradError):
        raise Unsuitable(f"PyTensor has no gradient for the log density of '{name}'.") from None


def _refuse_steps_and_waves(name: str, reader: LinearReader, parameters: list[Variable]) -> None:
    """A switch between formulas in the quantity that it tests, as in a hinge, is let be."""

    def varies_by_row(variable: Variable) -> bool:
        return reader.is_sampled(variable) and reader.inspector.size(variable) > 1

    for variable in ancestors(parameters):
        if operation(variable) in ops.WAVES and varies_by_row(variable):
            if not _is_phase(reader, variable.owner.inputs[0]):
                raise _passing_through(name, operation(variable), _PEAKED)
        for position, operand in enumerate(variable.owner.inputs if variable.owner else ()):
            if operation(operand) in ops.COMPARISONS and varies_by_row(operand):
                is_choice = operation(variable) is ops.Switch and position == 0
                compared = set(filter(varies_by_row, operand.owner.inputs))
                if not (is_choice and compared & set(ancestors(variable.owner.inputs[1:]))):
                    raise _passing_through(name, operation(operand), _JUMPING)


def _is_phase(reader: LinearReader, angle: Variable) -> bool:
    """Whether the coefficients only shift a wave. Each alias of a frequency would be a mode."""
    if not reader.has_form(angle):
        return False
    columns = abs(reader.form(angle).as_term().matrix).tocsc()
    return bool(
        np.all(columns.data == columns.data[columns.indptr[:-1]].repeat(np.diff(columns.indptr)))
    )


def _is_mirrored(reader: LinearReader, fold: Variable) -> bool:
    base, *power = fold.owner.inputs
    if power and (reader.inspector.roots(power[0]) or np.any(constant(power[0]) % 2)):
        return False
    return reader.has_coefficients(base) and not reader.form(base).offset.any()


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
            except NotLinear:
                continue
            outcomes = [np.broadcast_to(x, shape).ravel() for x in (observed, *map(constant, data))]
            if rows is not None:
                forms, outcomes = [x.take(rows) for x in forms], [y[rows] for y in outcomes]
            return Reading(family, forms, family.statistics(*outcomes))
    return None
