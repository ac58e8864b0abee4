"""Put the likelihoods as read, and the priors, together as a `Regression`."""

from collections.abc import Iterable

import numpy as np
import scipy.sparse as sp
from pytensor.graph.basic import Variable

from pymc_biwls import regression
from pymc_biwls.compat import LOG_CONCAVE, ONE_PEAK
from pymc_biwls.recognize.coordinates import Coordinates
from pymc_biwls.recognize.effects import EffectFinder
from pymc_biwls.recognize.forms import ONE, Form, Reading, Term, merged
from pymc_biwls.recognize.model_graph import ModelGraph
from pymc_biwls.recognize.quantities import Quantities
from pymc_biwls.regression import Likelihood, Predictor, Priors, Regression, Structure

_LOWEST_OFFSET = -1e30  # as good as minus infinity under any link, but zero times it is zero


def assemble(
    graph: ModelGraph,
    coordinates: Coordinates,
    quantities: Quantities,
    readings: dict[str, list[Reading]],
    with_effects: bool,
) -> Regression:
    atoms: list[int] = []
    likelihoods = [
        Likelihood(name, family, [_predictor(form, atoms) for form in forms], outcomes)
        for name, cases in readings.items()
        for family, forms, outcomes in cases
    ]
    mixing = merged([Term(sp.eye_array(len(atoms), format="csr"), np.array(atoms))], len(atoms))
    blocks, leaves = coordinates.blocks, {x: coordinates.piece(x) for x in quantities.leaves}
    values = EffectFinder(
        quantities,
        merged([quantities.expanded(mixing)], len(atoms)),
        {leaf: regression.coordinates_in(blocks, [piece]) for leaf, piece in leaves.items()},
        regression.variable_sizes(blocks),
        with_effects,
    ).result()
    structure = Structure(
        blocks=blocks,
        priors=_priors(graph, coordinates, graph.terms.keys() - readings.keys() - blocks.keys()),
        leaves=[(leaves[leaf], span) for leaf, span in values.leaves.items()],
        products=values.products,
        effects=values.effects,
        head=np.setdiff1d(np.arange(quantities.coordinates), values.effects.coordinate),
        drivers=values.drivers,
        is_linear=values.is_linear and not any(x.family.is_generic for x in likelihoods),
    )
    return Regression(structure, likelihoods, values.mixing)


def _predictor(form: Form, atoms: list[int]) -> Predictor:
    """One column for each atom that `form` uses. `atoms` gains the multiplier of each."""
    dense: dict[int, np.ndarray] = {}
    offset = np.where(form.offset == -np.inf, _LOWEST_OFFSET, form.offset)
    terms = [*form.terms, Term(np.broadcast_to(offset, form.size)[:, None], np.array([ONE]))]
    for term in (x for x in terms if not sp.issparse(x.matrix)):
        for atom, column in zip(term.atoms.tolist(), term.matrix.T, strict=True):
            dense[atom] = np.add(dense[atom], column, dtype=float) if atom in dense else column
    dense = {atom: column for atom, column in dense.items() if column[:64].any() or column.any()}
    sparse = merged([x for x in terms if sp.issparse(x.matrix)], form.size)
    numbers = len(atoms) + np.arange(len(dense) + len(sparse.atoms))
    atoms += [*dense, *sparse.atoms.tolist()]
    return Predictor(list(dense.values()), sparse.matrix, *np.split(numbers, [len(dense)]))


def _priors(graph: ModelGraph, coordinates: Coordinates, other_names: set[str]) -> Priors:
    others: list[Variable] = [term for name, term in graph.terms.items() if name in other_names]
    terms = [*coordinates.terms.values(), *coordinates.constraints, *coordinates.rewrite(others)]
    pieces = [coordinates.piece(term.sum()) for term in terms]
    kinds = [graph.distributions[name].name for name in coordinates.blocks]
    has_other_sources = any(piece.sampled for piece in pieces[len(pieces) - len(others) :])

    def mask(flags: Iterable[bool]) -> np.ndarray:
        sizes = [block.span.stop - block.span.start for block in coordinates.blocks.values()]
        return np.repeat(list(flags), sizes)

    return Priors(
        mean=coordinates.prior_mean,
        precision=sp.diags_array(coordinates.prior_precision, format="csr"),
        other_terms=[piece for piece in pieces if piece.sampled],
        has_unknown_shape=has_other_sources or not ONE_PEAK.issuperset(kinds),
        is_improper=mask(kind in ("flat", "half_flat") for kind in kinds),
        is_flat=mask(kind == "flat" for kind in kinds),
        is_odd=mask(kind not in LOG_CONCAVE for kind in kinds),
        is_periodic=mask(graph.transform(name) == "circular" for name in coordinates.blocks),
    )
