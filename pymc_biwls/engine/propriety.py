"""Detect a posterior that flat priors, or a perfect fit, leave improper."""

from collections.abc import Iterator

import numpy as np
import scipy.linalg
import scipy.sparse as sp

from pymc_biwls.design import weight_pairs
from pymc_biwls.engine.curvature import Curvature, WorkingModel, dense, working_model
from pymc_biwls.engine.mode import Mode, climb
from pymc_biwls.engine.target import Target
from pymc_biwls.errors import ImproperPosteriorError
from pymc_biwls.structure import MAX_DENSE_COEFFICIENTS, Structure

_TIGHT = 1e-9  # a climb this close drives separated rows' weights to nearly zero
_FAR = 100.0  # posterior sds, over which any proper posterior falls
_STRETCH = 1e3  # the same for a positive variable, as a factor
_NO_FALL = 0.01
_WEAK = 1e-5  # information this far below 1, or below the largest, suggests separation
_ROUNDING = 1e-14  # residuals this small beside the predictor are rounding errors
_SEPARATED = "the data are separated along them"


def check_proper(target: Target, curvature: Curvature, mode: Mode) -> None:
    """Raise if the noise has collapsed, or the density fails to fall in some direction."""
    structure = target.structure
    if any(len(likelihood.design.is_shared) > 1 for likelihood in structure.likelihoods):
        _check_noise(structure, working_model(target, [mode.coordinates]))
    with np.errstate(all="ignore"):
        for reason, direction, rise in _escapes(target, curvature, mode):
            if rise > -_NO_FALL:
                names = [structure.label(j) for j in np.flatnonzero(direction).tolist()]
                listed = ", ".join(names[:10]) + (", ..." if len(names) > 10 else "")
                raise ImproperPosteriorError(
                    f"The posterior is improper: {listed} have flat priors, and {reason}. "
                    "Give them a proper prior, such as a Normal or a HalfNormal."
                )


def _check_noise(structure: Structure, model: WorkingModel) -> None:
    information = model.gram.diagonal()
    signal = information * (structure.mixing @ model.values) ** 2
    first = 0
    for name, _, design in structure.likelihoods:
        span = slice(first, first := first + design.columns)
        is_exact = signal[span].sum() > design.model_rows * _ROUNDING**-2
        if len(design.is_shared) > 1 and (is_exact or information[span].max(initial=0) > 1e200):
            raise ImproperPosteriorError(
                f"The posterior is improper: the predictors fit the outcomes exactly in '{name}', "
                "so its noise collapses to zero. If the outcome varies, remove the predictor that "
                "it was computed from; if not, fix the scale of the noise at a number."
            )


def _escapes(
    target: Target, curvature: Curvature, mode: Mode
) -> Iterator[tuple[str, np.ndarray, float]]:
    """Reasons, masks of the coordinates that move, and the rise in log density far that way."""
    structure = target.structure
    positive = structure.is_improper & ~structure.is_flat
    if positive.any():
        far = np.where(structure.is_flat, _STRETCH, 1) * mode.coordinates
        far += np.log(_STRETCH) * positive
        yield _SEPARATED, structure.is_improper, _rise(target, mode, far)
        target.use(mode.metric)
    for position in np.flatnonzero(positive[structure.head]):
        row, u = mode.metric.root[position], np.zeros(structure.size)
        u[: len(row)] = row * (np.log(_STRETCH) / (row @ row))
        moves = np.arange(structure.size) == structure.head[position]
        yield "the data put no upper bound on them", moves, target.at_whitened(u) - mode.height

    if len(flat := np.flatnonzero(structure.is_flat)[:MAX_DENSE_COEFFICIENTS]):
        scales = structure.drivers if structure.has_scales else None
        mode = climb(target, curvature, mode.coordinates, held=scales, tolerance=_TIGHT)
        for reason, step, lengths in _weak_directions(target, curvature, mode, flat):
            far, moves = mode.coordinates.copy(), np.zeros(structure.size, dtype=bool)
            far[flat] += step
            moves[flat] = abs(step * lengths) > 1e-3 * abs(step * lengths).max()
            yield reason, moves, _rise(target, mode, far)


def _rise(target: Target, mode: Mode, point: np.ndarray) -> float:
    """In the log density from the mode to `point`, where the gradient may overflow."""
    target.at(mode.coordinates)
    before = target.point.log_f[0]
    target.at(point)
    return target.point.log_f[0] - before


def _weak_directions(
    target: Target, curvature: Curvature, mode: Mode, flat: np.ndarray
) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Long steps in the `flat` coordinates that the data may not resist, and the columns' lengths.

    Collinear columns leave a direction that changes no predictor. Under separation, or a softmax
    with no reference class, a direction changes predictors but meets almost no weight.
    """
    structure, model = target.structure, working_model(target, [mode.coordinates])
    head_mixing = curvature.head_mixing(curvature.value_jacobian(mode.coordinates))
    mixing = sp.hstack([sp.csr_array(head_mixing), sp.csr_array(curvature.effect_mixing)], "csr")
    mixing = mixing[:, np.argsort(np.append(structure.head, structure.effects.coordinate))[flat]]
    plain, weighted = (dense(mixing.T @ (x @ mixing)) for x in (_plain_gram(target), model.gram))
    lengths = np.sqrt(np.where(np.diagonal(plain) > 0, np.diagonal(plain), 1.0))
    spectrum, vectors = scipy.linalg.eigh(plain / lengths / lengths[:, None])
    vectors, is_null = vectors / lengths[:, None], spectrum < 1e-13
    reach = _STRETCH * max(1.0, abs(mode.coordinates[flat] * lengths).max())
    for null in (
        (vectors[:, is_null].sum(axis=1), *vectors[:, is_null].T[:3]) if is_null.any() else ()
    ):
        yield "their columns are collinear", reach * null, lengths
    if is_null.all():
        return

    basis = vectors[:, ~is_null] / np.sqrt(spectrum[~is_null])
    weights, rotation = scipy.linalg.eigh(basis.T @ weighted @ basis)
    basis = basis @ rotation
    weak = basis[:, weights < _WEAK * max(1.0, weights[-1])]
    drifts = [weak @ (weak.T @ plain @ x[flat]) for x in (mode.last_move, mode.coordinates)]
    steps = []
    for direction in [*drifts, *weak.T[:3], *-weak.T[:3]]:
        if (length := direction @ plain @ direction) > 0:
            weight = max(direction @ weighted @ direction, 1e-10 * weights[-1] * length, 1e-200)
            steps.append(direction * _FAR / np.sqrt(weight))
    for step in steps:
        backwards = mode.coordinates.copy()
        backwards[flat] -= step
        is_level = _rise(target, mode, backwards) > -_NO_FALL
        reason = "the data tell only their differences, as in a softmax with no reference class"
        yield reason if is_level else _SEPARATED, step, lengths


def _plain_gram(target: Target) -> np.ndarray | sp.csr_array:
    """Over the design's columns, with the same weight, in sum 1, on each predictor of each row."""
    grams = []
    for likelihood, like in zip(target.structure.likelihoods, target.weights, strict=True):
        design = likelihood.design
        is_diagonal = np.array([k == m for k, m in weight_pairs(len(design.is_shared))])
        grams.append(design.gram(np.broadcast_to(is_diagonal[:, None] / design.rows, like.shape)))
    return grams[0] if len(grams) == 1 else sp.block_diag(list(map(sp.coo_array, grams)), "csr")
