"""See through a link however it is spelled, by showing that undoing it leaves a linear form."""

from contextlib import suppress
from functools import partial

import numpy as np
from pytensor.graph.basic import Variable

from pymc_biwls.compat import ops
from pymc_biwls.evaluation import operation
from pymc_biwls.recognize.algebra import Algebra, Unproved
from pymc_biwls.recognize.forms import Form, total
from pymc_biwls.recognize.linear import LinearReader, NotLinear
from pymc_biwls.recognize.pointwise import Pointwise


def _is_predictor(reader: LinearReader, variable: Variable) -> bool:
    is_plain = operation(variable) is not ops.Neg
    return is_plain and (reader.is_linear(variable) or reader.has_coefficients(variable))


def _is_small(reader: LinearReader, variable: Variable) -> bool:
    return not _wraps_a_sigmoid(variable) and reader.has_form(variable)


def _wraps_a_sigmoid(variable: Variable) -> bool:
    """As a leaf, the logit of a sigmoid would round to infinity where PyMC's density is fine."""
    if (kind := operation(variable)) in {ops.Log, ops.Log1p, ops.Neg, ops.Sub, *ops.GATHERS}:
        return any(map(_wraps_a_sigmoid, variable.owner.inputs))
    return kind is ops.Sigmoid


def affine_form(reader: LinearReader, variable: Variable, with_leaves: bool) -> Form:
    """The form that `variable` equals, though it may be spelled as a link of an inverse link.

    With `with_leaves`, any small part may be taken as it stands, as a leaf.
    """
    if with_leaves:
        with suppress(NotLinear):
            return affine_form(reader, variable, False)
    is_input = partial(_is_small if with_leaves else _is_predictor, reader)
    if not reader.inspector.roots(variable) or is_input(variable):
        return reader.form(variable)
    row, shape = Pointwise(reader, is_input), reader.inspector.shape(variable)
    output = row.scalar(variable, np.arange(reader.inspector.size(variable)))
    try:
        offset, slopes = Algebra(row.sources, row.data).affine(output)
    except Unproved as failure:
        raise NotLinear(operation(variable)) from failure
    terms = [row.form(scalar).scaled(slope) for scalar, slope in slopes.items()]
    return total([Form.fixed(offset), *terms]).broadcast((int(np.prod(shape)),)).reshaped(shape)
