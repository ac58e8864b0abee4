"""Read an observed variable or a Potential as a family, its predictors and its outcomes."""

import numpy as np
from pytensor.graph.basic import Variable

from pymc_biwls.compat import ops
from pymc_biwls.evaluation import constant, operation
from pymc_biwls.families.base import SPELLINGS
from pymc_biwls.recognize import refusals
from pymc_biwls.recognize.classes import read_classes
from pymc_biwls.recognize.coordinates import Coordinates
from pymc_biwls.recognize.forms import Reading
from pymc_biwls.recognize.linear import LinearReader, NotLinear
from pymc_biwls.recognize.links import affine_form
from pymc_biwls.recognize.model_graph import ModelGraph
from pymc_biwls.recognize.own_density import read_own_density
from pymc_biwls.recognize.quantities import Quantities

_TITLES = {"t": "StudentT", "lognormal": "LogNormal", "vonmises": "VonMises"}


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
    refusals.refuse_jumps(name, reader, term)
    if kind == "Mixture":
        refusals.refuse_mixture(name)
    parameters = coordinates.rewrite(parameters)
    is_data = parameters and not graph.inspector.roots(outcome := graph.observed[name])
    if is_data and kind.startswith("hurdle_"):
        if readings := _read_hurdle(reader, kind, parameters, constant(outcome), shape):
            return readings
    elif is_data and (found := _read_built_in(reader, kind, parameters, constant(outcome), shape)):
        return [found]

    refusals.refuse_steps_and_waves(name, reader, parameters)
    title = _TITLES.get(kind) or (kind.title().replace("_", "") if kind.islower() else kind)
    try:
        readings = read_own_density(title, reader, term)
    except NotLinear:
        refusals.refuse_without_gradient(name, reader, term)
        raise
    if any(reading.family.has_valleys for reading in readings):
        refusals.refuse_twin_peaks(name, reader, term, parameters)
    return readings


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
    if kind in (ops.Add, ops.Sub) and len(varying) == len(inputs):
        parts = [summands(x, graph) for x in inputs]
        if len(set(map(graph.inspector.shape, parts))) == 1:
            return potential.owner.op(*parts)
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
            return Reading(family, forms, family.statistics(*outcomes), rows)
    return None
