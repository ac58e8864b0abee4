"""Choose the variables to sample, and read the likelihoods in them."""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pytensor
from pymc import Model

from pymc_biwls.compat import suits_gradient_sampler
from pymc_biwls.errors import USE_NUTS, UnsupportedModelError, quoted, refusing
from pymc_biwls.evaluation import constant
from pymc_biwls.recognize.assembly import assemble
from pymc_biwls.recognize.coordinates import Coordinates
from pymc_biwls.recognize.crossings import crossed_names, with_own_scalings
from pymc_biwls.recognize.data_checks import check_data
from pymc_biwls.recognize.forms import Reading
from pymc_biwls.recognize.inspection import data_in
from pymc_biwls.recognize.likelihoods import read_likelihood, summands
from pymc_biwls.recognize.limits import check_size
from pymc_biwls.recognize.linear import NotLinear
from pymc_biwls.recognize.memory import Memory
from pymc_biwls.recognize.model_graph import ModelGraph
from pymc_biwls.recognize.quadratic import NotFields, read_ties
from pymc_biwls.recognize.quantities import Quantities
from pymc_biwls.recognize.refusals import Unsuitable
from pymc_biwls.recognize.ties import check_ties
from pymc_biwls.regression import Regression


class Recognition(NamedTuple):
    graph: ModelGraph
    coordinates: Coordinates
    regression: Regression
    left_out: dict[str, str]
    """Why each other free variable is left to PyMC."""
    unread: dict[str, str]
    """Why each likelihood that is not in the regression enters by PyMC's own, slower, graph."""


@pytensor.config.change_flags(traceback__limit=0)  # a stack for each new variable is slow
def recognize(
    model: Model,
    names: Collection[str] | None = None,
    with_effects: bool = True,
    start: Mapping[str, np.ndarray] | None = None,
    first_row: int | None = 0,
    memory: Memory | None = None,
) -> Recognition:
    """Read `model`, for the named free variables or for all that can be sampled.

    Errors count the rows from `first_row`. Without it, the rows are taken to be valid.
    """
    sources = [*model.observed_RVs, *model.potentials] or model.free_RVs
    with refusing(f"read the model of {quoted(source.name for source in sources)}"):
        return _recognize(ModelGraph(model, start, memory), names, with_effects, first_row)


def _recognize(
    graph: ModelGraph, names: Collection[str] | None, with_effects: bool, first_row: int | None
) -> Recognition:
    left_out = _unsuitable(graph, names)
    check_size(graph, [name for name in graph.values if name not in left_out])
    if first_row is not None:
        check_data(graph, first_row)
    reader, crossed = _Reader(graph, left_out, with_effects), set[str]()
    found, exempt = reader.read(crossed)
    while with_effects and (more := _crossed_in(found) - crossed):
        second = reader.read(crossed := crossed | more)
        if second[0].unread.keys() - found.unread.keys():
            break
        found, exempt = second

    for name in graph.values.keys() - found.coordinates.blocks.keys() - left_out.keys():
        left_out[name] = "enters no likelihood that the step can take"
        if names is not None:
            raise UnsupportedModelError(
                f"'{name}' {left_out[name]}. {' '.join(reader.refused.values())} "
                "Leave it out of vars."
            )
    check_ties(graph, found.regression.structure, exempt)
    return found


def _crossed_in(found: Recognition) -> set[str]:
    signed = list(filter(found.coordinates.is_signed, found.coordinates.blocks))
    return crossed_names(found.regression.structure, signed)


class _Reader:
    """Each attempt may find a term to refuse or a prior that is no field, for the next to heed."""

    def __init__(self, graph: ModelGraph, left_out: dict[str, str], with_effects: bool) -> None:
        self._graph, self._left_out, self._with_effects = graph, left_out, with_effects
        self._candidates = _likelihood_candidates(graph)
        self.refused: dict[str, str] = {}
        self._generic: set[str] = set()
        self._untied = set() if with_effects else set(graph.values)

    def read(self, crossed: Collection[str]) -> tuple[Recognition, set[str]]:
        """The model, and the names of the terms whose ties are accounted for."""
        while True:
            try:
                if found := self._attempt(crossed):
                    return found
            except NotFields as failure:
                self._untied.update(failure.args)

    def _sampled(self) -> list[str]:
        if sampled := _connected(self._graph, self._candidates, self.refused, self._left_out):
            return sampled
        reasons = [*self.refused.values(), *(f"'{x}' {y}." for x, y in self._left_out.items())]
        free = quoted(self._graph.values) or "a free variable"
        reason = " ".join(reasons) or f"No observed variable or Potential depends on {free}."
        raise UnsupportedModelError(f"{reason} {USE_NUTS}")

    def _attempt(self, crossed: Collection[str]) -> tuple[Recognition, set[str]] | None:
        graph = self._graph
        coordinates = Coordinates(graph, self._sampled(), self._untied, self._generic)
        quantities = Quantities(len(coordinates.prior_mean))
        ties = read_ties(graph, coordinates, quantities)
        likelihoods = [name for name in self._candidates if name not in ties.terms]
        if ties.fields and not likelihoods:
            raise NotFields(*ties.fields)
        coordinates.tied.update(ties.fields)
        if variables := [x for name, x in coordinates.variables.items() if name in crossed]:
            terms = coordinates.rewrite([graph.terms[name] for name in likelihoods])
            coordinates.crossed = with_own_scalings(variables, terms, graph.inspector)

        likelihoods = [name for name in likelihoods if name not in self.refused]
        readings, unread, failures = _read_all(graph, coordinates, quantities, likelihoods)
        own = {*unread, *failures, *(x for x, y in readings.items() if y[0].family.is_generic)}
        if coordinates.tied & coordinates.standardised and own - self._generic:
            self._generic |= own
            return None
        if failures:
            self.refused |= failures
            return None
        unread |= self.refused
        regression = assemble(
            graph, coordinates, quantities, readings, unread, ties, self._with_effects
        )
        exempt = {*self._candidates, *coordinates.standardised, *ties.terms}
        return Recognition(graph, coordinates, regression, self._left_out, unread), exempt


def _unsuitable(graph: ModelGraph, names: Collection[str] | None) -> dict[str, str]:
    reasons = {}
    for name, value in graph.values.items():
        if names is not None and name not in names:
            reasons[name] = "is not in vars"
        elif not value.dtype.startswith("float"):
            reasons[name] = "is discrete"
        elif not suits_gradient_sampler(graph.model[name]):
            reasons[name] = f"has a step method of its own ({graph.distributions[name].name})"
        if names is not None and name in names and name in reasons:
            raise UnsupportedModelError(f"'{name}' {reasons[name]}. Leave it out of vars.")
    return reasons


def _is_predicted(graph: ModelGraph, name: str) -> bool:
    """Whether a variable is a missing outcome or a Normal forecast, on which nothing depends."""
    if not (name.endswith("_unobserved") or graph.distributions[name].name == "normal"):
        return False
    others = (term for other, term in graph.terms.items() if other != name)
    return not any(graph.values[name] in graph.inspector.roots(term) for term in others)


def _likelihood_candidates(graph: ModelGraph) -> list[str]:
    """The observed variables, and the Potentials that have rows of data."""
    potentials = [potential.name for potential in graph.model.potentials]

    def has_rows(name: str) -> bool:
        rows = summands(graph.terms[name], graph)
        size = graph.inspector.size(rows)
        return size > 1 and any(np.size(constant(x)) >= size for x in data_in([rows]))

    observed = [name for name in graph.observed if graph.inspector.size(graph.terms[name])]
    return [*observed, *filter(has_rows, potentials)] or potentials


def _connected(
    graph: ModelGraph, likelihoods: list[str], refused: Collection[str], left_out: Collection[str]
) -> list[str]:
    """The variables in `likelihoods`, in their priors and Potentials, and so on; and forecasts."""
    roots = {name: graph.inspector.roots(term) for name, term in graph.terms.items()}
    potentials = [x.name for x in graph.model.potentials if x.name not in refused]
    reached = set().union(*(roots[name] for name in likelihoods if name not in refused))
    known = -1
    while known < (known := len(reached)):
        for name, value in reversed(graph.values.items()):
            if value in reached or (
                roots[name] & reached and name not in left_out and _is_predicted(graph, name)
            ):
                reached |= roots[name]
        reached.update(*(roots[name] for name in potentials if roots[name] & reached))
    return [
        name for name, value in graph.values.items() if value in reached and name not in left_out
    ]


def _read_all(
    graph: ModelGraph, coordinates: Coordinates, quantities: Quantities, candidates: Sequence[str]
) -> tuple[dict[str, list[Reading]], dict[str, str], dict[str, str]]:
    """The readings, why some terms are left as they are, and why others are refused."""
    sampled = {graph.values[name] for name in coordinates.blocks}
    readings, unread, failures = {}, {}, {}
    for name in candidates:
        if sampled.isdisjoint(graph.inspector.roots(graph.terms[name])):
            continue
        try:
            readings[name] = read_likelihood(name, graph, coordinates, quantities)
        except Unsuitable as failure:
            failures[name] = str(failure)
        except NotLinear as cause:
            unread[name] = (
                f"'{name}' is not computed row by row ({cause}), so PyMC's graph runs it."
            )
    if not (readings or unread or failures):
        failures = dict.fromkeys(candidates, "No likelihood depends directly on the variables.")
    return readings, unread, failures
