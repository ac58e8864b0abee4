"""Detect a posterior that flat priors, or a perfect fit, leave improper."""

from collections.abc import Iterator

import numpy as np
import scipy.linalg
import scipy.sparse as sp

from pymc_biwls.density.density import Density
from pymc_biwls.errors import ImproperPosteriorError, listed
from pymc_biwls.geometry.curvature import Curvature
from pymc_biwls.geometry.mode import Mode, climb
from pymc_biwls.geometry.whitening import Whitened
from pymc_biwls.matrices import block_diagonal, dense
from pymc_biwls.regression import MAX_DENSE_COEFFICIENTS

_TIGHT = 1e-9  # a climb this close drives separated rows' weights to nearly zero
_FAR = 100.0  # posterior sds, over which any proper posterior falls
_STRETCH = 1e3  # the same for a positive variable, as a factor
_NO_FALL = 0.01
_RUN_AWAY = np.log(1e150)  # a climb that passes this was stopped by overflow alone
_WEAK = 1e-5  # information this far below 1, or below the largest, suggests separation
_ROUNDING = 1e-14  # residuals this small beside the predictor are rounding errors
_SEPARATED = "the data are separated along them"


def check_proper(curvature: Curvature, mode: Mode) -> None:
    """Raise if the noise has collapsed, or the density fails to fall in some direction."""
    structure, density = curvature.structure, curvature.density
    if any(len(part.design.is_shared) > 1 for part in density.layout.parts):
        _check_noise(density, mode)
    with np.errstate(all="ignore"):
        for reason, direction, rise in _escapes(curvature, mode):
            if rise > -_NO_FALL:
                names = listed(map(structure.label, np.flatnonzero(direction).tolist()))
                raise ImproperPosteriorError(
                    f"The posterior is improper: {names} have flat priors, and {reason}. "
                    "Give them a proper prior, such as a Normal or a HalfNormal."
                )


def _check_noise(density: Density, mode: Mode) -> None:
    model = density.working_model([mode.coordinates])
    information = model.gram.diagonal()
    signal = information * (density.layout.mixing @ model.values) ** 2
    for (name, _, design, *_), span in zip(density.layout.parts, density.layout.spans, strict=True):
        is_exact = signal[span].sum() > design.model_rows * _ROUNDING**-2
        if len(design.is_shared) > 1 and (is_exact or information[span].max(initial=0) > 1e200):
            raise ImproperPosteriorError(
                f"The posterior is improper: the predictors fit the outcomes exactly in '{name}', "
                "so its noise collapses to zero. If the outcome varies, remove the predictor that "
                "it was computed from; if not, fix the scale of the noise at a number."
            )


def _escapes(curvature: Curvature, mode: Mode) -> Iterator[tuple[str, np.ndarray, float]]:
    """Reasons, masks of the coordinates that move, and the rise in log density far that way."""
    density, structure, priors = curvature.density, curvature.structure, curvature.structure.priors
    if structure.fields:
        yield _loosest_level(density, mode)
    if (positive := priors.is_improper & ~priors.is_flat).any():
        if (has_run_away := positive & (mode.coordinates > _RUN_AWAY)).any():
            yield _SEPARATED, has_run_away, 0.0
        far = np.where(priors.is_flat, _STRETCH, 1) * mode.coordinates + np.log(_STRETCH) * positive
        yield _SEPARATED, priors.is_improper, _rise(density, mode, far)
    for position in np.flatnonzero(positive[structure.head]):
        row = mode.metric.root.matrix[position]
        end = Whitened(density, mode.metric).along_head(row * (np.log(_STRETCH) / (row @ row)))
        moves = np.arange(structure.size) == structure.head[position]
        yield "the data put no upper bound on them", moves, end.height - mode.height

    if len(flat := np.flatnonzero(priors.is_flat)[:MAX_DENSE_COEFFICIENTS]):
        scales = structure.drivers if structure.has_scales else None
        mode = climb(curvature, mode.coordinates, held=scales, tolerance=_TIGHT)
        for reason, step, lengths in _weak_directions(curvature, mode, flat):
            far, moves = mode.coordinates.copy(), np.zeros(structure.size, dtype=bool)
            far[flat] += step
            moves[flat] = abs(step * lengths) > 1e-3 * abs(step * lengths).max()
            yield reason, moves, _rise(density, mode, far)


def _loosest_level(density: Density, mode: Mode) -> tuple[str, np.ndarray, float]:
    """A pivot that is only rounding error gives one element of u which the density ignores."""
    whitened, head = Whitened(density, mode.metric), len(density.structure.head)
    here = whitened.through(mode.coordinates)
    nudged = whitened.at(here.u + _NO_FALL * (np.arange(len(here.u)) >= head))
    loosest = head + np.argmax((nudged.gradient - here.gradient)[head:])
    far = whitened.at(here.u + _FAR * (np.arange(len(here.u)) == loosest)).coordinates
    moves = abs(far - mode.coordinates) > 1e-3 * abs(far - mode.coordinates).max()
    return (
        "neither the data nor a constraint fixes the field's level",
        moves,
        _rise(density, mode, far),
    )


def _rise(density: Density, mode: Mode, point: np.ndarray) -> float:
    """In the log density from the mode to `point`, where the gradient may overflow."""
    return density.at(point)[0] - density.at(mode.coordinates)[0]


def _weak_directions(
    curvature: Curvature, mode: Mode, flat: np.ndarray
) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    """Long steps in the `flat` coordinates that the data may not resist, and the columns' lengths.

    Collinear columns leave a direction that changes no predictor. Under separation, or a softmax
    with no reference class, a direction changes predictors but meets almost no weight.
    """
    density, structure = curvature.density, curvature.structure
    grams = [block_diagonal([part.design.plain_gram() for part in density.layout.parts])]
    grams.append(density.working_model([mode.coordinates]).gram)
    head_mixing = curvature.head_mixing(curvature.value_jacobian(mode.coordinates))
    mixing = sp.hstack([sp.csr_array(head_mixing), sp.csr_array(curvature.effect_mixing)], "csr")
    places = np.zeros(structure.size, dtype=int)
    places[np.append(structure.head, structure.effects.coordinate)] = np.arange(mixing.shape[1])
    mixing = mixing[:, places[flat]]
    plain, weighted = (dense(mixing.T @ (x @ mixing)) for x in grams)
    lengths = np.sqrt(np.where(np.diagonal(plain) > 0, np.diagonal(plain), 1.0))
    spectrum, vectors = scipy.linalg.eigh(plain / lengths / lengths[:, None])
    vectors, is_null = vectors / lengths[:, None], spectrum < 1e-13
    reach = _STRETCH * max(1.0, abs(mode.coordinates[flat] * lengths).max())
    nulls = vectors[:, is_null].T
    for null in [nulls.sum(axis=0), *nulls[:3]] if len(nulls) else ():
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
        is_level = _rise(density, mode, backwards) > -_NO_FALL
        reason = "the data tell only their differences, as in a softmax with no reference class"
        yield reason if is_level else _SEPARATED, step, lengths
