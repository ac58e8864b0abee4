"""Put the likelihoods as read, and the priors, together as a `Regression`."""

from collections.abc import Collection, Iterable
from functools import partial

import numpy as np
import scipy.sparse as sp

from pymc_biwls import regression
from pymc_biwls.compat import LOG_CONCAVE, ONE_PEAK
from pymc_biwls.errors import USE_NUTS, UnsupportedModelError, quoted
from pymc_biwls.recognize.coordinates import Coordinates
from pymc_biwls.recognize.effects import EffectFinder
from pymc_biwls.recognize.forms import ONE, Form, Reading, Term, merged
from pymc_biwls.recognize.model_graph import ModelGraph
from pymc_biwls.recognize.pencils import SMALL_ORDER, with_sparse_products
from pymc_biwls.recognize.quadratic import NotFields, Ties
from pymc_biwls.recognize.quantities import Quantities
from pymc_biwls.regression import (
    FEW_LINKS,
    Block,
    Fields,
    Likelihood,
    Predictor,
    Priors,
    Regression,
    Structure,
)

# A dense factor of all the effects pays if they are few, or the process is much of them.
_DENSE_ANYWAY, _DENSE_MULTIPLE = 400, 4
_MOST_LINK_PAIRS = 5e6  # each is a term of a sparse precision, for each gradient
_LOWEST_OFFSET = -1e30  # as good as minus infinity under any link, but zero times it is zero


def assemble(
    graph: ModelGraph,
    coordinates: Coordinates,
    quantities: Quantities,
    readings: dict[str, list[Reading]],
    unread: Collection[str],
    ties: Ties,
    with_effects: bool,
) -> Regression:
    atoms: list[int] = []
    likelihoods = [
        Likelihood(name, family, [_predictor(form, atoms) for form in forms], outcomes, origins)
        for name, cases in readings.items()
        for family, forms, outcomes, origins in cases
    ]
    mixing = merged(
        [Term(sp.eye_array(len(atoms), format="csr"), np.array(atoms, int))], len(atoms)
    )
    blocks, leaves = coordinates.blocks, {x: coordinates.piece(x) for x in quantities.leaves}
    in_fields = _mask(coordinates, [name in ties.fields for name in blocks])
    other_names = graph.terms.keys() - readings.keys() - blocks.keys()
    priors = _priors(graph, coordinates, ties, other_names, unread)
    finder = EffectFinder(
        quantities,
        merged([quantities.expanded(mixing)], len(atoms)),
        {leaf: regression.coordinates_in(blocks, [piece]) for leaf, piece in leaves.items()},
        regression.variable_sizes(blocks),
        with_effects & ~priors.is_unread,
        (ties.precision, ties.sums),
        in_fields | _mask(coordinates, [name not in coordinates.terms for name in blocks]),
        in_fields,
    )
    values, fields = finder.result(), None
    head = np.setdiff1d(np.arange(quantities.coordinates), values.effects.coordinate)
    if failed := set(ties.fields) & set(_names(blocks, head)):
        raise NotFields(*failed)
    links = np.diff(values.effects.link_start)
    processes = _names(blocks, np.sort(values.effects.coordinate[links > FEW_LINKS]))
    most = max(_DENSE_ANYWAY, _DENSE_MULTIPLE * int(links.max(initial=0)))
    is_dense = bool(processes) and len(links) <= most
    if ties.fields and not is_dense and np.sum(links**2) > _MOST_LINK_PAIRS:
        raise UnsupportedModelError(
            f"The dense covariance of {quoted(processes)} cannot share a factor with the "
            f"{len(links):,} effects of this model. Use pm.gp.HSGP for it, or: {USE_NUTS}"
        )
    if names := [*ties.fields, *processes * is_dense]:
        drivers = {x: np.flatnonzero(finder.hyperparameters(blocks[x].span)) for x in names}
        hyperparameters = {name: _names(blocks, x) for name, x in drivers.items()}
        # A short sum of noise under no hyperparameter is as well off as plain coefficients.
        short = {x for x in ties.fields if np.prod(blocks[x].shape) <= SMALL_ORDER}
        if not any(hyperparameters.values()) and short & coordinates.standardised:
            raise NotFields(*short & coordinates.standardised)
        fields = Fields(hyperparameters, values.precision, values.sums, is_dense)
    structure = Structure(
        blocks=blocks,
        priors=priors,
        leaves=[(leaves[leaf], span) for leaf, span in values.leaves.items()],
        products=values.products,
        effects=values.effects,
        head=head,
        drivers=values.drivers,
        is_curved=values.is_curved,
        is_linear=not (values.is_curved.any() or any(x.family.is_generic for x in likelihoods)),
        fields=fields,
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


def _names(blocks: dict[str, Block], coordinates: np.ndarray) -> list[str]:
    """The variables to which some of the sorted `coordinates` belong."""
    ends = {
        name: coordinates.searchsorted([x.span.start, x.span.stop]) for name, x in blocks.items()
    }
    return [name for name, (first, last) in ends.items() if first < last]


def _mask(coordinates: Coordinates, flags: Iterable[bool]) -> np.ndarray:
    sizes = [block.span.stop - block.span.start for block in coordinates.blocks.values()]
    return np.repeat(list(flags), sizes)


def _priors(
    graph: ModelGraph,
    coordinates: Coordinates,
    ties: Ties,
    other_names: set[str],
    unread: Collection[str],
) -> Priors:
    others = {
        x: coordinates.rewrite([term])[0] for x, term in graph.terms.items() if x in other_names
    }
    terms = [
        with_sparse_products(term, graph.inspector) if name in ties.terms else term
        for name, term in (coordinates.terms | others).items()
    ]
    pieces = [coordinates.piece(term.sum()) for term in [*terms, *coordinates.constraints]]
    kinds = [
        "normal" if x in ties.fields else graph.distributions[x].name for x in coordinates.blocks
    ]
    has_other_sources = any(
        coordinates.piece(others[x]).sampled for x in others.keys() - ties.terms
    )
    in_unread = {name for x in unread for name in coordinates.piece(others[x]).sampled}
    mask = partial(_mask, coordinates)
    return Priors(
        mean=coordinates.prior_mean,
        precision=coordinates.prior_precision,
        other_terms=[piece for piece in pieces if piece.sampled],
        has_unknown_shape=has_other_sources or not ONE_PEAK.issuperset(kinds),
        is_improper=mask(kind in ("flat", "half_flat") for kind in kinds),
        is_flat=mask(kind == "flat" for kind in kinds),
        is_odd=mask(kind not in LOG_CONCAVE for kind in kinds),
        is_periodic=mask(graph.transform(name) == "circular" for name in coordinates.blocks),
        is_unread=mask(name in in_unread for name in coordinates.blocks),
    )
