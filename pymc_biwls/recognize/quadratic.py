"""Find the fields: read the Gaussian ties between a variable's elements from a log density's graph.

What is read here shapes the proposal only. The density still comes from the graph itself.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
import pytensor
import pytensor.tensor as pt
import scipy.sparse as sp
from pytensor.graph.basic import Apply, Variable
from pytensor.graph.traversal import toposort
from pytensor.raise_op import CheckAndRaise

from pymc_biwls.compat import ops
from pymc_biwls.evaluation import constant, copied, flattened, operation
from pymc_biwls.recognize.coordinates import FEWEST_TIED, Coordinates
from pymc_biwls.recognize.forms import ONE, Form, Term, merged, split
from pymc_biwls.recognize.inspection import Inspector
from pymc_biwls.recognize.linear import LinearReader, NotLinear
from pymc_biwls.recognize.model_graph import ModelGraph
from pymc_biwls.recognize.quantities import Quantities
from pymc_biwls.regression import Entries, stacked

_LONG_ROW, _MOST_LONG_ROWS = 32, 100  # each costs two solves, and a shorter one fills in little
_TIED_SHARE = 0.5  # of a field's elements: fewer may be the Normal start of another kind of walk


class NotFields(Exception):
    """These variables must be read again, as if they were no fields."""


class Ties(NamedTuple):
    """As `Fields`, but over the numbers of `Quantities`, and with every entry's mirror image."""

    fields: list[str]
    terms: list[str]
    precision: Entries
    sums: Entries


def read_ties(graph: ModelGraph, coordinates: Coordinates, quantities: Quantities) -> Ties:
    """From the variables' own priors, Potentials, and Normals observed at zero as constraints."""
    candidates = {name: (coordinates.terms[name], [name]) for name in coordinates.tied}
    vectors = [
        name
        for name in coordinates.blocks.keys() - coordinates.untied
        if graph.inspector.size(graph.values[name]) >= FEWEST_TIED
        and (name in coordinates.tied or name not in coordinates.terms)
        and graph.transform(name) in ("", "zerosum")
    ]
    for name in graph.terms.keys() - graph.values.keys() if vectors else ():
        if name not in graph.observed or _is_constraint(graph, name):
            roots = graph.inspector.roots(term := coordinates.rewrite([graph.terms[name]])[0])
            if subjects := [x for x in vectors if coordinates.variables[x] in roots]:
                candidates[name] = term, subjects

    found = {}
    for name, (term, subjects) in sorted(candidates.items()):
        variables = frozenset(coordinates.variables[x] for x in subjects)
        reader = LinearReader(graph.inspector, coordinates, quantities, 1, variables)
        if parts := _read(term, reader, quantities, may_have_outcomes=name in graph.values):
            found[name] = parts
    whole = stacked([precision for parts in found.values() for precision, _ in parts])
    is_tied = np.zeros(quantities.coordinates + 1, dtype=bool)
    is_tied[whole.row[(whole.row != whole.column) & (whole.column != ONE)]] = True
    fields = [
        name
        for name, block in coordinates.blocks.items()
        if name in coordinates.rotated
        or (
            any(name in candidates[term][1] for term in found)
            and is_tied[1:][block.span].mean() >= _TIED_SHARE
        )
    ]
    if failed := coordinates.tied - set(fields):
        raise NotFields(*failed)

    terms = [name for name in found if not set(fields).isdisjoint(candidates[name][1])]
    precision, sums, count = [], [], 0
    for tied, summed in (part for name in terms for part in found[name]):
        precision.append(tied)
        sums.append(summed._replace(row=count + summed.row))
        count += summed.row.max(initial=-1) + 1
    return Ties(fields, terms, stacked(precision), stacked(sums))


def _is_constraint(graph: ModelGraph, name: str) -> bool:
    outcome = graph.observed[name]
    is_normal = graph.distributions[name].name == "normal" and not graph.inspector.roots(outcome)
    return is_normal and not np.any(constant(outcome))


def _read(
    term: Variable, reader: LinearReader, quantities: Quantities, may_have_outcomes: bool
) -> list[tuple[Entries, Entries]]:
    """The precision and the long rows of each product in `term` that is Gaussian."""

    def form(variable: Variable) -> Form:
        return reader.form(reader.inspector.tidy([variable], {})[0])

    def rows(form: Form) -> Term:
        offset = Term(np.broadcast_to(form.offset, form.size)[:, None], np.array([ONE]))
        return merged([quantities.expanded(merged([*form.terms, offset], form.size))], form.size)

    parts = []
    for weight, left, right in _products(term, reader.inspector, reader.subjects):
        with suppress(NotLinear):
            if not may_have_outcomes and any(np.ptp(form(x).offset) for x in (left, right)):
                return []
            shape = (weighted := form(weight * left)).shape
            first, second = rows(weighted), rows(form(right).broadcast(shape))
            is_long = (np.diff(second.matrix.indptr) > _LONG_ROW) & (left is right)
            sums = stacked([])
            if is_long.any() and is_long.sum() <= _MOST_LONG_ROWS:
                matrix, atoms = rows(form(pt.sqrt(-2 * weight) * left))
                long = matrix[is_long].tocoo()
                sums = Entries(long.row, *split(atoms[long.col])[::-1], long.data)
                first, second = (Term(x.matrix[~is_long], x.atoms) for x in (first, second))
            both = sp.coo_array(first.matrix.T @ second.matrix)
            (a, row), (b, column) = split(first.atoms[both.row]), split(second.atoms[both.col])
            half = quantities.times(a, b), -both.data
            parts.append(
                (stacked([Entries(row, column, *half), Entries(column, row, *half)]), sums)
            )
    return parts


def _products(
    term: Variable, inspector: Inspector, subjects: Collection[Variable]
) -> Iterator[tuple[Variable, Variable, Variable]]:
    """Each weight that is free of `subjects`, with the two arrays whose product it multiplies."""

    def moves(variable: Variable) -> bool:
        return not inspector.roots(variable).isdisjoint(subjects)

    def operands(node: Apply) -> list[Variable]:
        kind, moving = operation(node.outputs[0]), list(filter(moves, node.inputs))
        is_power = kind is ops.Pow and not inspector.roots(node.inputs[1])
        if kind is ops.Sqr or (is_power and np.all(constant(node.inputs[1]) == 2)):
            return 2 * moving
        is_inner = kind in ops.DOTS and len(moving) == 2 and inspector.size(node.out) == 1
        return moving if kind is ops.Mul or is_inner else []

    (term,) = inspector.tidy(flattened([term], {}, _respelled), {})
    nodes = {node: pair for node in toposort([term]) if len(pair := operands(node)) == 2}
    if not nodes:
        return
    try:
        weights = pytensor.grad(term.sum(), [x.out for x in nodes], disconnected_inputs="ignore")
    except TypeError, NotImplementedError:  # an operation with no derivative
        return
    for (node, (left, right)), weight in zip(
        nodes.items(), inspector.tidy(weights, {}), strict=True
    ):
        if moves(weight):
            continue
        if operation(node.out) in ops.DOTS:
            yield weight.ravel(), left.ravel(), right.ravel()
        else:
            others = [x for x in node.inputs if not moves(x) and operation(node.out) is ops.Mul]
            yield pt.mul(weight, *others), left, right


def _respelled(node: Apply, inputs: list[Variable]) -> Sequence[Variable]:
    """Without parameter checks, and with a vector walk's solves as products."""
    if (
        operation(node.outputs[0]) is ops.SolveTriangular
        and getattr(node.op, "core_op", node.op).b_ndim == 1
    ):
        return [(pt.linalg.inv(inputs[0]) * inputs[1][..., None, :]).sum(-1)]
    return inputs[:1] if isinstance(node.op, CheckAndRaise) else copied(node, inputs)
