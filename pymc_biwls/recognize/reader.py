"""Choose the variables to sample, read the likelihoods, and assemble the structure."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp
from pymc import Model
from pytensor.graph.basic import Variable

from pymc_biwls.design import Design
from pymc_biwls.errors import USE_NUTS, UnsupportedModelError, quoted, refusing
from pymc_biwls.evaluation import constant
from pymc_biwls.native.graph_routine import Graph
from pymc_biwls.native.internals import suits_gradient_sampler
from pymc_biwls.recognize.columns import split_columns
from pymc_biwls.recognize.coordinates import Coordinates
from pymc_biwls.recognize.data_checks import check_data
from pymc_biwls.recognize.effects import ValueLayout
from pymc_biwls.recognize.forms import Reading, Term, merged
from pymc_biwls.recognize.graphs import data_in
from pymc_biwls.recognize.least_squares import compressed
from pymc_biwls.recognize.likelihoods import ShapeVaries, read_likelihood, summands
from pymc_biwls.recognize.limits import check_head, check_size
from pymc_biwls.recognize.linear import NotLinear, ProductOfCoefficients
from pymc_biwls.recognize.model_graph import ModelGraph
from pymc_biwls.recognize.quantities import Quantities
from pymc_biwls.recognize.ties import check_crossed_products, check_ties
from pymc_biwls.structure import Likelihood, Piece, Structure

# In the coordinates that PyMC's default transforms give them
_LOG_CONCAVE = {"normal", "multivariate_normal", "zero_sum_normal", "gaussian_random_walk", "flat"}
_LOG_CONCAVE |= {"laplace", "logistic", "uniform", "beta", "dirichlet", "truncated_normal"}
_LOG_CONCAVE |= {"halfnormal", "HalfCauchy", "HalfStudentT", "half_flat", "exponential", "gamma"}
_LOG_CONCAVE |= {"invgamma", "lognormal", "WeibullBeta", "LKJCorr", "_LKJCholeskyCov"}
_ONE_PEAK = _LOG_CONCAVE | {"t", "cauchy", "vonmises"}


@dataclass(frozen=True)
class Recognition:
    graph: ModelGraph
    coordinates: Coordinates
    structure: Structure
    left_out: dict[str, str]
    """Why each other free variable is left to PyMC."""
    unread: dict[str, str]
    """Why each likelihood that is not in the structure's enters by PyMC's own, slower, graph."""


def recognize(
    model: Model,
    names: Collection[str] | None = None,
    with_effects: bool = True,
    start: Mapping[str, np.ndarray] | None = None,
) -> Recognition:
    """Read `model`, for the named free variables or for all that can be sampled."""
    sources = [*model.observed_RVs, *model.potentials] or model.free_RVs
    with refusing(f"read the model of {quoted(source.name for source in sources)}"):
        return _recognize(ModelGraph(model, start), names, with_effects)


def _recognize(graph: ModelGraph, names: Collection[str] | None, with_effects: bool) -> Recognition:
    left_out = _unsuitable(graph, names)
    check_size(graph, [name for name in graph.values if name not in left_out])
    check_data(graph)
    candidates = _likelihood_candidates(graph)
    unread: dict[str, str] = {}
    while True:
        sampled = _connected(graph, candidates, unread, left_out)
        if not sampled:
            reasons = [*unread.values(), *(f"'{x}' {why}." for x, why in left_out.items())]
            free = quoted(graph.values) or "a free variable"
            reason = " ".join(reasons) or f"No observed variable or Potential depends on {free}."
            raise UnsupportedModelError(f"{reason} {USE_NUTS}")
        coordinates = Coordinates(graph, sampled)
        quantities = Quantities(len(coordinates.prior_mean))
        readings, failures = _read_all(graph, coordinates, quantities, candidates, unread)
        if not failures:
            break
        unread |= failures

    for name in graph.values.keys() - sampled - left_out.keys():
        left_out[name] = "enters no likelihood that could be read as a regression"
        if names is not None:
            raise UnsupportedModelError(
                f"'{name}' {left_out[name]}. {' '.join(unread.values())} Leave it out of vars."
            )
    structure = _assemble(graph, coordinates, quantities, readings, with_effects)
    check_ties(graph, structure, candidates)
    check_crossed_products(structure)
    return Recognition(graph, coordinates, structure, left_out, unread)


def _unsuitable(graph: ModelGraph, names: Collection[str] | None) -> dict[str, str]:
    reasons = {}
    for name, value in graph.values.items():
        if names is not None and name not in names:
            reasons[name] = "is not in vars"
        elif not value.dtype.startswith("float"):
            reasons[name] = "is discrete"
        elif not suits_gradient_sampler(graph.model[name]):
            reasons[name] = f"has a step method of its own ({graph.distributions[name].name})"
        elif name.endswith("_unobserved") and names is None:
            reasons[name] = "holds imputed values"
        if names is not None and name in names and name in reasons:
            raise UnsupportedModelError(f"'{name}' {reasons[name]}. Leave it out of vars.")
    return reasons


def _likelihood_candidates(graph: ModelGraph) -> list[str]:
    """The observed variables, and the Potentials that have rows of data."""
    potentials = [potential.name for potential in graph.model.potentials]

    def has_rows(name: str) -> bool:
        rows = summands(graph.terms[name], graph)
        size = graph.graphs.size(rows)
        return size > 1 and any(np.size(constant(x)) >= size for x in data_in([rows]))

    observed = [name for name in graph.observed if graph.graphs.size(graph.terms[name])]
    return [*observed, *filter(has_rows, potentials)] or potentials


def _connected(
    graph: ModelGraph, likelihoods: list[str], unread: Collection[str], left_out: Collection[str]
) -> list[str]:
    """The variables in `likelihoods`, in their priors and Potentials, and so on, in order."""
    roots = {name: graph.graphs.roots(term) for name, term in graph.terms.items()}
    potentials = [x.name for x in graph.model.potentials if x.name not in unread]
    reached = set().union(*(roots[name] for name in likelihoods if name not in unread))
    known = -1
    while known < (known := len(reached)):
        for name, value in reversed(graph.values.items()):
            if value in reached:
                reached |= roots[name]
        reached.update(*(roots[name] for name in potentials if roots[name] & reached))
    return [
        name for name, value in graph.values.items() if value in reached and name not in left_out
    ]


def _read_all(
    graph: ModelGraph,
    coordinates: Coordinates,
    quantities: Quantities,
    candidates: Sequence[str],
    unread: Collection[str],
) -> tuple[dict[str, list[Reading]], dict[str, str]]:
    sampled = {graph.values[name] for name in coordinates.blocks}
    readings, failures = {}, {}
    for name in candidates:
        if name in unread or sampled.isdisjoint(graph.graphs.roots(graph.terms[name])):
            continue
        try:
            readings[name] = read_likelihood(name, graph, coordinates, quantities)
        except ShapeVaries as setter:
            failures[name] = (
                f"The shape of an array in '{name}' depends on the value of '{setter}'. Keep every "
                "row and choose with a switch, as in pm.math.switch(np.arange(n) < k, left, right)."
            )
        except NotLinear as failure:
            is_product = isinstance(failure, ProductOfCoefficients)
            how = "are multiplied together by" if is_product else "pass through"
            failures[name] = f"'{name}' is not a regression: its coefficients {how} {failure}."
    if not readings and not failures:
        failures = dict.fromkeys(candidates, "No likelihood depends directly on the variables.")
    return readings, failures


def _assemble(
    graph: ModelGraph,
    coordinates: Coordinates,
    quantities: Quantities,
    readings: dict[str, list[Reading]],
    with_effects: bool,
) -> Structure:
    likelihoods, column_atoms, is_sparse = [], [], []
    named = [(name, reading) for name, cases in readings.items() for reading in cases]
    for name, (family, predictors, outcomes) in named:
        parts = [split_columns(form, quantities) for form in predictors]
        if family.is_least_squares:
            parts, outcomes = compressed(parts, outcomes)
        design = Design([part.columns for part in parts], outcomes, predictors[0].size)
        likelihoods.append(Likelihood(name, family, design))
        column_atoms += [*(part.dense_atoms for part in parts), *(x.sparse_atoms for x in parts)]
        is_sparse.append(np.arange(design.columns) >= design.dense.shape[1])
    atoms = np.concatenate(column_atoms)
    columns = merged([Term(sp.eye_array(len(atoms), format="csr"), atoms)], len(atoms))

    blocks, size = coordinates.blocks, quantities.coordinates
    sampled_names = {variable: name for name, variable in coordinates.variables.items()}
    given_names = {variable: name for name, variable in coordinates.given.items()}
    order = {name: number for number, name in enumerate(graph.values)}

    def inputs(output: Variable, names: dict[Variable, str]) -> list[Variable]:
        roots = graph.graphs.roots(output) & names.keys()
        return sorted(roots, key=lambda root: order[names[root]])

    def piece(output: Variable) -> Piece:
        sampled, given = inputs(output, sampled_names), inputs(output, given_names)
        return Piece(
            Graph(output.astype("float64"), sampled, given),
            [sampled_names[x] for x in sampled],
            [given_names[x] for x in given],
        )

    def coordinates_in(leaf: Variable) -> np.ndarray:
        spans = [blocks[sampled_names[x]].span for x in inputs(leaf, sampled_names)]
        return np.concatenate([np.arange(0), *(np.arange(x.start, x.stop) for x in spans)])

    sizes = [block.span.stop - block.span.start for block in blocks.values()]
    layout = ValueLayout(
        quantities,
        merged([quantities.expanded(columns)], len(atoms)),
        {leaf: coordinates_in(leaf) for leaf in quantities.leaves},
        np.repeat(sizes, sizes),
        np.concatenate(is_sparse),
        np.full(size, with_effects),
    ).result()
    head = np.setdiff1d(np.arange(size), layout.effects.coordinate)
    check_head(list(readings), len(head), len(layout.products), size)

    others = [x for x in graph.terms if x not in readings and x not in blocks]
    terms = [*coordinates.terms.values(), *coordinates.constraints]
    terms += coordinates.rewrite([graph.terms[x] for x in others])
    kinds = {name: graph.distributions[name].name for name in blocks}
    other_terms = [piece(term.sum()) for term in terms if inputs(term, sampled_names)]
    has_other_sources = any(graph.graphs.roots(graph.terms[x]) - given_names.keys() for x in others)

    def mask(flags: Iterable[bool]) -> np.ndarray:
        return np.repeat(list(flags), sizes)

    return Structure(
        blocks=blocks,
        likelihoods=likelihoods,
        mixing=layout.mixing,
        leaves=[(piece(leaf), span) for leaf, span in layout.leaves.items()],
        products=layout.products,
        prior_mean=coordinates.prior_mean,
        prior_precision=coordinates.prior_precision,
        other_terms=other_terms,
        head=head,
        effects=layout.effects,
        drivers=layout.drivers,
        is_linear=layout.is_linear and not any(x.family.key for x in likelihoods),
        standardised=frozenset(coordinates.standardised),
        is_improper=mask(kind in ("flat", "half_flat") for kind in kinds.values()),
        is_flat=mask(kind == "flat" for kind in kinds.values()),
        has_odd_prior=mask(kind not in _LOG_CONCAVE for kind in kinds.values()),
        is_periodic=mask(graph.transform(name) == "circular" for name in blocks),
        has_unknown_terms=has_other_sources or not _ONE_PEAK.issuperset(kinds.values()),
    )
