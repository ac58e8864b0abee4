"""See through a link however it is spelled, by showing that undoing it leaves a linear form."""

from collections.abc import Callable
from functools import partial

import numpy as np
from pytensor.graph.basic import Variable

from pymc_biwls.evaluation import operation
from pymc_biwls.recognize.algebra import Algebra, Unproved
from pymc_biwls.recognize.forms import Form, total
from pymc_biwls.recognize.linear import LinearReader, NotLinear
from pymc_biwls.recognize.pointwise import Pointwise


def _is_predictor(reader: LinearReader, variable: Variable) -> bool:
    if operation(variable) == "Neg":
        return False
    return reader.is_linear(variable) or reader.has_coefficients(variable)


def affine_form(reader: LinearReader, variable: Variable, with_leaves: bool) -> Form:
    """The form that `variable` equals, though it may be spelled as a link of an inverse link.

    With `with_leaves`, any small part may be taken as it stands, as a leaf.
    """
    is_input: Callable[[Variable], bool] = (
        reader.has_form if with_leaves else partial(_is_predictor, reader)
    )
    if not reader.graphs.roots(variable) or is_input(variable):
        return reader.form(variable)
    row, shape = Pointwise(reader, is_input), reader.graphs.shape(variable)
    output = row.scalar(variable, np.arange(reader.graphs.size(variable)))
    try:
        offset, slopes = Algebra(row.sources, row.data).affine(output)
    except Unproved as failure:
        raise NotLinear(operation(variable)) from failure
    terms = [row.form(scalar).scaled(slope) for scalar, slope in slopes.items()]
    return total([Form.fixed(offset), *terms]).broadcast((int(np.prod(shape)),)).reshaped(shape)
