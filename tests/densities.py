"""Compare a model's reading with PyMC's untouched log density, near the start and very far away."""

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.replace import vectorize_graph

from pymc_biwls import BIWLSMetropolis, InvalidDataError, UnsupportedModelError
from pymc_biwls.engine.target import Target
from pymc_biwls.evaluation import Evaluator, evaluate, stabilised
from pymc_biwls.recognize.reader import recognize
from pymc_biwls.verify import Reference

SPREADS = (0.1, 0.3, 1, 3, 10, 30, 100, 1000)
_EXP_UNDERFLOWS = 700
_NO_MASS = 1e100  # a log density below minus this may be held there


def compiled(model):
    """The reading, and its log density as the sampler computes it."""
    sampler = BIWLSMetropolis(model=model).sampler
    target = Target(sampler.structure, sampler.coordinates.given_values(sampler.initial_point))

    def log_density(x):
        target.at(x)
        return target.point.log_f[0]

    return sampler.recognition, log_density


def interpreted(model):
    """The same from the reading's graphs, which takes no compiler."""
    recognition = recognize(model)
    structure, effects = recognition.structure, recognition.structure.effects
    given = recognition.coordinates.given_values(recognition.graph.initial_point)
    rows = [_row_log_density(likelihood) for likelihood in structure.likelihoods]

    pieces = [*(leaf for leaf, _ in structure.leaves), *structure.other_terms]
    evaluators = {piece.graph: _evaluator(piece.graph) for piece in pieces}

    def piece_at(piece, x):
        blocks = [structure.blocks[name] for name in piece.sampled]
        arguments = [x[block.span].reshape(block.shape) for block in blocks]
        arguments += [*(given[name] for name in piece.given), *piece.graph.data]
        return evaluators[piece.graph](*arguments)

    def log_density(x):
        values = np.zeros(structure.mixing.shape[1])
        values[: len(x) + 1] = *x, 1
        for leaf, span in structure.leaves:
            values[span] = np.ravel(piece_at(leaf, x))
        for result, left, right in structure.products:
            values[result] = values[left] * values[right]
        values[effects.coordinate] *= values[effects.scale]
        owners = np.repeat(effects.coordinate, np.diff(effects.link_start))
        np.add.at(values, owners, values[effects.link_scale] * x[effects.link_source])
        ends = np.cumsum([likelihood.design.columns for likelihood in structure.likelihoods])
        parts = np.split(structure.mixing @ values, ends[:-1])
        total = sum(row(part) for row, part in zip(rows, parts, strict=True))
        total -= 0.5 * structure.prior_precision @ (x - structure.prior_mean) ** 2
        return total + sum(piece_at(term, x)[0] for term in structure.other_terms)

    return recognition, log_density


def _evaluator(graph):
    output = stabilised([graph.output], "local_check_parameter_to_ninf_switch")
    return Evaluator(graph.inputs, output)


def _row_log_density(likelihood):
    design = likelihood.design
    counts, *outcomes = np.hstack(design.outcomes)[:, : design.rows]
    inputs = {pt.dscalar(): pt.dvector() for _ in (*design.sparse, *outcomes)}
    row = likelihood.family.row(*inputs)
    whole = row.log_density + (0 if row.factor is None else pt.log(row.factor))
    at = Evaluator(list(inputs.values()), [vectorize_graph(whole, inputs)])

    def total(multipliers):
        dense, first = design.dense_columns(), design.dense_start
        predictors = [
            multipliers[first[k] : first[k + 1]] @ dense[first[k] : first[k + 1]]
            + sparse @ multipliers[design.sparse_start[k] : design.sparse_start[k + 1]]
            for k, sparse in enumerate(design.sparse)
        ]
        return np.sum(counts * at(*predictors, *outcomes)[0])

    return total


def spreads_compared(recognition, log_density):
    """Assert that the densities differ by one constant wherever PyMC's holds its precision.

    Returns the distances from the start at which they could be compared.
    """
    graph, coordinates, rng = recognition.graph, recognition.coordinates, np.random.default_rng(0)
    reference, start = Reference(recognition), coordinates.from_point(graph.initial_point)
    given, compared = coordinates.given_values(graph.initial_point), []
    for spread in np.repeat(SPREADS, 2):
        # Far points move few coordinates, or some scale would overflow in nearly all of them.
        moves = rng.random(len(start)) < (1 if spread < 3 else 0.3)
        moves[rng.integers(len(start))] = True
        x = start + spread * moves * rng.standard_normal(len(start))
        with np.errstate(all="ignore"):
            values = coordinates.to_values(x[None], given)
            point = graph.initial_point | {name: value[0, ...] for name, value in values.items()}
            (theirs, rounding), plain = reference.careful(point), reference.plain(point)
            if np.isnan(theirs) and spread < 1:
                theirs, rounding = plain, 0
            inputs = {value: point[value.name] for value in graph.values.values()}
            ours = log_density(x) - sum(map(np.sum, evaluate(coordinates.log_jacobians, inputs)))
            is_same_point = np.allclose(coordinates.from_point(point), x, rtol=1e-9, atol=1e-9)
        if theirs == -np.inf:
            assert not np.isfinite(ours), f"{ours} where the model rules the point out"
        elif abs(x).max() > _EXP_UNDERFLOWS and (ours == -np.inf or np.isnan(plain)):
            continue
        elif abs(theirs) < _NO_MASS and is_same_point:
            compared.append((spread, ours - theirs, 1e-6 + 1e-6 * abs(theirs) + 4 * rounding))
    for spread, gap, tolerance in compared:
        _, first_gap, first_tolerance = compared[0]
        assert abs(gap - first_gap) <= tolerance + first_tolerance, (spread, gap - first_gap)
    return [spread for spread, *_ in compared]


def is_right_or_refused(read, model):
    """Assert that it is one of the two, and return whether the model was taken."""
    try:
        if len(spreads_compared(*read(model))) > 1:
            return True
        compiled(model)
    except (UnsupportedModelError, InvalidDataError) as refusal:
        # These two mean that something of ours failed.
        assert "Please report it" not in str(refusal)
        assert "BIWLSMetropolis could not" not in str(refusal)
        assert any(f"'{name}'" in str(refusal) for name in model.named_vars), refusal
        return False
    raise AssertionError("PyMC's log density is finite nowhere, and yet the model was taken")
