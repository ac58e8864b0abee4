"""Compare a model's reading with PyMC's untouched log density, near the start and very far away."""

from unittest import mock

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.replace import vectorize_graph

from pymc_biwls import BIWLSMetropolis, InvalidDataError, UnsupportedModelError
from pymc_biwls.check import Reference
from pymc_biwls.density.density import Density
from pymc_biwls.evaluation import Evaluator, stabilised
from pymc_biwls.families import generic
from pymc_biwls.recognize.reader import recognize

SPREADS = (0.1, 0.3, 1, 3, 10, 30, 100, 1000)
_EXP_RANGE = 700
_NO_MASS = 1e100  # a log density below minus this may be held there


def compiled(model):
    """The model's graph and coordinates, and its log density as the sampler computes it."""
    posterior = BIWLSMetropolis(model=model).posterior
    density = Density(posterior.layout, posterior.coordinates.given_values(posterior.initial_point))
    return posterior.graph, posterior.coordinates, lambda x: density.at(x)[0]


def interpreted(model):
    """The same from the plain data that recognition returns, which takes no compiler."""
    graph, coordinates, (structure, likelihoods, mixing), *_ = recognize(model)
    effects, priors = structure.effects, structure.priors
    given = coordinates.given_values(graph.initial_point)
    rows = [_row_log_density(likelihood) for likelihood in likelihoods]
    leaves = [(_function(leaf, structure.blocks, given), span) for leaf, span in structure.leaves]
    terms = [_function(term, structure.blocks, given) for term in priors.other_terms]

    def log_density(x):
        values = np.zeros(mixing.shape[1])
        values[: len(x) + 1] = *x, 1
        for leaf, span in leaves:
            values[span] = np.ravel(leaf(x))
        for result, left, right in structure.products:
            values[result] = values[left] * values[right]
        values[effects.coordinate] *= values[effects.scale]
        owners = np.repeat(effects.coordinate, np.diff(effects.link_start))
        np.add.at(values, owners, values[effects.link_scale] * x[effects.link_source])
        normal = -0.5 * priors.precision @ (x - priors.mean) ** 2
        return normal + sum(row(mixing @ values) for row in rows) + sum(term(x) for term in terms)

    return graph, coordinates, log_density


def _function(piece, blocks, given):
    output = stabilised([piece.output], "local_check_parameter_to_ninf_switch")
    at = Evaluator([*piece.sampled.values(), *piece.given.values()], output)
    spans, fixed = [blocks[name] for name in piece.sampled], [given[name] for name in piece.given]
    return lambda x: at(*(x[span].reshape(shape) for _, span, shape in spans), *fixed)[0]


def _row_log_density(likelihood):
    inputs = {pt.dscalar(): pt.dvector() for _ in (*likelihood.predictors, *likelihood.outcomes)}
    with mock.patch.object(generic, "derivative", return_value=None):  # slow, and not needed
        row = likelihood.family.row(*inputs)
    whole = row.log_density + (0 if row.factor is None else pt.log(row.factor))
    at = Evaluator(list(inputs.values()), [vectorize_graph(whole, inputs)])
    outcomes = [np.asarray(column, dtype=float) for column in likelihood.outcomes]

    def total(multipliers):
        predictors = [
            sum(map(np.multiply, multipliers[x.dense_multipliers], x.dense, strict=True))
            + x.sparse @ multipliers[x.sparse_multipliers]
            for x in likelihood.predictors
        ]
        return np.sum(at(*predictors, *outcomes)[0])

    return total


def spreads_compared(graph, coordinates, log_density):
    """Assert that the densities differ by one constant wherever PyMC's holds its precision.

    Returns the distances from the start at which they could be compared.
    """
    rng, reference = (
        np.random.default_rng(0),
        Reference(graph, graph.terms.keys() - graph.values.keys()),
    )
    start = coordinates.from_point(graph.initial_point)
    given, gap, compared = coordinates.given_values(graph.initial_point), None, []
    for spread in np.repeat(SPREADS, 2):
        # Far points move few coordinates, or some scale would overflow in nearly all of them.
        moves = rng.random(len(start)) < (1 if spread < 3 else 0.3)
        moves[rng.integers(len(start))] = True
        x = start + spread * moves * rng.standard_normal(len(start))
        with np.errstate(all="ignore"):
            (point,) = coordinates.to_points(x[None], given)
            if not np.allclose(coordinates.from_point(point), x, rtol=1e-9, atol=1e-9):
                continue
            ours, plain = log_density(x) - coordinates.log_jacobian(point), reference.plain(point)
            gap = ours - plain if gap is None and np.isfinite(plain) else gap
            if gap is not None and abs(ours - plain - gap) < 1e-6 * (1 + abs(plain)) < np.inf:
                compared.append(spread)
                continue
            theirs, rounding = reference.careful(point)
        has_overflowed = ours == -np.inf and (plain == ours or abs(x).max() > _EXP_RANGE)
        if theirs == -np.inf:
            assert not np.isfinite(ours), f"{ours} where the model rules the point out"
        elif abs(theirs) < _NO_MASS and not (np.isnan(plain) or has_overflowed):
            gap = ours - theirs if gap is None else gap
            assert abs(ours - theirs - gap) < 1e-6 * (1 + abs(theirs)) + 4 * rounding, spread
            compared.append(spread)
    return compared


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
        spellings = (form.format(x) for x in model.named_vars for form in ("'{}'", " {}["))
        assert any(spelling in str(refusal) for spelling in spellings), refusal
        return False
    raise AssertionError("PyMC's log density is finite nowhere, and yet the model was taken")
