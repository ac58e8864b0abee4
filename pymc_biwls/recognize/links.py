"""See through a link however it is spelled, by testing whether undoing it leaves a linear form.

An analytic function that is affine at several arbitrary points is affine everywhere, bar a
coincidence. So only analytic operations may take part: a clip or a switch could differ anywhere.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from pymc_biwls.native.interpreter import evaluate, operation
from pymc_biwls.recognize.forms import ONE, Form, split, total
from pymc_biwls.recognize.linear import LinearReader, NotLinear
from pymc_biwls.recognize.pointwise import Pointwise

ANALYTIC = {"", "Add", "Sub", "Mul", "TrueDiv", "Neg", "Reciprocal", "Sqr", "Sqrt", "Pow", "Cast"}
ANALYTIC |= {"Exp", "Expm1", "Exp2", "Log", "Log1p", "Log2", "Log10", "Log1mexp", "Softplus"}
ANALYTIC |= {"Sigmoid", "Tanh", "Erf", "Erfc", "Erfcx", "Erfinv", "Erfcinv", "Ndtri", "Ndtr"}
ANALYTIC |= {"Abs", "Sign"}  # PyMC applies these to scales, which keep their sign

_SPARE_PROBES = 5


def is_sum_of_terms(reader: LinearReader, variable: Variable) -> bool:
    """Whether `variable` adds up terms of a predictor, some of which vary from row to row."""
    if operation(variable) not in ("Add", "Sub"):
        return False
    varying = [x for x in variable.owner.inputs if reader.graphs.roots(x)]
    if len(varying) < 2 or not reader.has_form(variable) or reader.graphs.size(variable) == 1:
        return False
    # A sum of leaves alone, such as log(p) - log(1 - p), is part of a link.
    return any((split(term.atoms)[1] != ONE).any() for term in reader.form(variable).terms)


def _is_predictor(reader: LinearReader, variable: Variable) -> bool:
    if operation(variable) == "Neg":
        return False
    return reader.is_linear(variable) or is_sum_of_terms(reader, variable)


def affine_form(reader: LinearReader, variable: Variable, with_leaves: bool) -> Form:
    """The form that `variable` equals, though it may be spelled as a link of an inverse link.

    With `with_leaves`, any small part may be taken as it stands, as a leaf.
    """
    is_input: Callable[[Variable], bool] = (
        reader.has_form if with_leaves else partial(_is_predictor, reader)
    )
    row = Pointwise(reader, variable, is_input)
    if row.output in row.forms:
        return row.forms[row.output]
    for name in map(operation, ancestors([row.output])):
        if name not in ANALYTIC:
            raise NotLinear(name)

    count = len(row.forms)
    spare = np.random.default_rng(0).uniform(0.2, 1.2, (_SPARE_PROBES, count))
    spare *= np.where((np.arange(_SPARE_PROBES)[:, None] >> np.arange(count) % 3) % 2, 1, -1)
    probes = np.vstack([np.zeros(count), np.eye(count), spare])
    data = {scalar: column.astype(float) for scalar, column in row.data.items()}
    offset, *results = (
        np.asarray(evaluate([row.output], data | dict(zip(row.forms, probe, strict=True)))[0])
        for probe in probes
    )
    with np.errstate(invalid="ignore"):
        # A zero exposure makes the predictor minus infinity whatever the coefficients.
        changes = [np.where((x == -np.inf) & (offset == -np.inf), 0, x - offset) for x in results]
    slopes = changes[:count]
    for probe, change in zip(spare, changes[count:], strict=True):
        expected = sum(step * slope for step, slope in zip(probe, slopes, strict=True))
        if not np.all(abs(change - expected) <= 1e-11 * (1 + abs(expected) + abs(offset))):
            raise NotLinear(_outermost(variable))
    terms = [
        form.scaled(snapped(slope))
        for form, slope in zip(row.forms.values(), slopes, strict=True)
        if snapped(slope).any()
    ]
    return total([Form.fixed(np.where(abs(offset) < 1e-14, 0, offset)), *terms])


def snapped(slope: np.ndarray) -> np.ndarray:
    """`slope` without the rounding errors of probing, so that equal terms cancel exactly."""
    rounded = np.round(4 * slope) / 4
    slope = np.where(abs(slope - rounded) < 1e-11, rounded, slope)
    return np.asarray(slope.flat[0]) if slope.size and slope.min() == slope.max() else slope


def _outermost(variable: Variable) -> str:
    return operation(variable) or str(variable)
