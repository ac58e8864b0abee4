"""Likelihoods on which no sampler that follows gradients can be trusted."""

from functools import partial
from typing import NoReturn

import numpy as np
import pytensor
from pytensor.gradient import NullTypeGradError
from pytensor.graph.basic import Variable
from pytensor.graph.traversal import ancestors

from pymc_biwls.compat import ops
from pymc_biwls.evaluation import constant, evaluate, operation
from pymc_biwls.recognize.inspection import first_operation
from pymc_biwls.recognize.linear import LinearReader

_JUMPING = "the likelihood jumps"
_PEAKED = "the posterior may have more peaks than any search finds"


class Unsuitable(Exception):
    """The message says why."""


def refuse_jumps(name: str, reader: LinearReader, term: Variable) -> None:
    _refuse_varying_shapes(name, reader, term)
    if jump := first_operation([term], ops.JUMPS, reader.is_sampled):
        raise _passing_through(name, jump, _JUMPING)


def refuse_mixture(name: str) -> NoReturn:
    raise Unsuitable(f"'{name}' is a Mixture, whose components can swap, so {_PEAKED}.")


def refuse_twin_peaks(
    name: str, reader: LinearReader, term: Variable, parameters: list[Variable]
) -> None:
    """For a term whose single rows have several peaks."""
    if not parameters and (wave := first_operation([term], ops.WAVES, reader.is_sampled)):
        raise _passing_through(name, wave, _PEAKED)
    if fold := first_operation(parameters, ops.FOLDS, partial(_is_mirrored, reader)):
        raise _passing_through(name, fold, "the posterior has mirror modes")


def _passing_through(name: str, kind: type, effect: str) -> Unsuitable:
    return Unsuitable(f"The coefficients of '{name}' pass through {kind.__name__}, so {effect}.")


def _refuse_varying_shapes(name: str, reader: LinearReader, term: Variable) -> None:
    for variable in ancestors([term]):
        if variable.owner and reader.is_sampled(variable):
            for array in (variable, *variable.owner.inputs):
                if setters := reader.inspector.shape_setters(array):
                    raise Unsuitable(
                        f"The shape of an array in '{name}' depends on the value of "
                        f"'{min(setter.name for setter in setters)}'. Keep every row and choose "
                        "with a switch, as in pm.math.switch(np.arange(n) < k, left, right)."
                    )


def refuse_without_gradient(name: str, reader: LinearReader, term: Variable) -> None:
    try:
        pytensor.grad(term.sum(), list(reader.sampled), disconnected_inputs="ignore")
    except NotImplementedError, NullTypeGradError:
        raise Unsuitable(f"PyTensor has no gradient for the log density of '{name}'.") from None


def refuse_steps_and_waves(name: str, reader: LinearReader, parameters: list[Variable]) -> None:
    """A switch between formulas in the quantity that it tests, as in a hinge, is let be."""

    def varies_by_row(variable: Variable) -> bool:
        return reader.is_sampled(variable) and reader.inspector.size(variable) > 1

    for variable in ancestors(parameters):
        is_wave = operation(variable) in ops.WAVES and varies_by_row(variable)
        if is_wave and not _is_phase(reader, variable.owner.inputs[0]):
            raise _passing_through(name, operation(variable), _PEAKED)
        for position, operand in enumerate(variable.owner.inputs if variable.owner else ()):
            if operation(operand) in ops.COMPARISONS and varies_by_row(operand):
                is_choice = operation(variable) is ops.Switch and position == 0
                compared = set(filter(varies_by_row, operand.owner.inputs))
                is_hinge = is_choice and compared & set(ancestors(variable.owner.inputs[1:]))
                if not (is_hinge or _is_seamless(reader, operand, parameters)):
                    raise _passing_through(name, operation(operand), _JUMPING)


def _is_seamless(reader: LinearReader, test: Variable, outputs: list[Variable]) -> bool:
    """Whether a comparison's result changes nothing where its sides meet, as in a broken stick."""
    rng, shape = np.random.default_rng(0), reader.inspector.shape(test)
    point = {x: y + rng.random(y.shape).astype(x.dtype) for x, y in reader.inspector.point.items()}
    sides = test.owner.inputs
    for side, other in (sides, sides[::-1]):
        if reader.inspector.shape(side) == shape:
            meeting = {side: np.broadcast_to(evaluate([other], point)[0], shape)}
            ends = (
                evaluate(outputs, point | meeting | {test: np.full(shape, x)})
                for x in (False, True)
            )
            if all(map(np.allclose, *ends, strict=True)):
                return True
    return False


def _is_phase(reader: LinearReader, angle: Variable) -> bool:
    """Whether the coefficients only shift a wave. Each alias of a frequency would be a mode."""
    if not reader.has_form(angle):
        return False
    columns = abs(reader.form(angle).as_term().matrix).tocsc()
    firsts = columns.data[columns.indptr[:-1]]
    return np.array_equal(columns.data, firsts.repeat(np.diff(columns.indptr)))


def _is_mirrored(reader: LinearReader, fold: Variable) -> bool:
    base, *power = fold.owner.inputs
    if power and (reader.inspector.roots(power[0]) or np.any(constant(power[0]) % 2)):
        return False
    return reader.has_coefficients(base) and not reader.form(base).offset.any()
