"""Detect a posterior that flat priors, or a perfect fit, leave improper."""

import numpy as np
import scipy.linalg

from pymc_biwls.design import weight_pairs
from pymc_biwls.engine.curvature import dense
from pymc_biwls.engine.target import Target
from pymc_biwls.errors import ImproperPosteriorError
from pymc_biwls.structure import MAX_DENSE_COEFFICIENTS, Structure


def flat_coordinates(structure: Structure) -> np.ndarray:
    """A mask of the coordinates that no prior or other term bounds."""
    return (structure.prior_precision == 0) & ~structure.coordinates_of(structure.other_terms)


def check_proper(target: Target, mode: np.ndarray, last_move: np.ndarray) -> None:
    """Raise if the density fails to fall far along some direction of the flat coordinates.

    Collinear columns leave a direction that changes no predictor. Separated data leave one along
    which the mode search was still moving when it stopped.
    """
    structure = target.structure
    flat = np.flatnonzero(flat_coordinates(structure))[:MAX_DENSE_COEFFICIENTS]
    gram = _unweighted_gram(target, flat)
    lengths = np.sqrt(np.where(np.diagonal(gram) > 0, np.diagonal(gram), 1.0))
    spectrum, vectors = scipy.linalg.eigh(gram / lengths / lengths[:, None])
    null = vectors[:, spectrum < 1e-13].sum(axis=1)
    target.at(mode)
    height = target.point.log_f[0]
    for reason, direction in [
        ("their columns are collinear", null),
        ("the data are separated along them", last_move[flat] * lengths),
        ("the data are separated along them", mode[flat] * lengths),
    ]:
        if not direction.any():
            continue
        direction = direction / np.abs(direction).max()
        direction[np.abs(direction) < 1e-5] = 0
        # A thousand units of the predictor, or of its present size where an identity link is used
        far = mode.copy()
        far[flat] += 1e3 * max(1.0, np.abs(mode[flat] * lengths).max()) * direction / lengths
        target.at(far)
        if target.point.log_f[0] > height - 0.01:
            names = [structure.label(j) for j in flat[np.abs(direction) > 1e-3]]
            listed = ", ".join(names[:10]) + (", ..." if len(names) > 10 else "")
            raise ImproperPosteriorError(
                f"The posterior is improper: {listed} have flat priors, and {reason}. "
                "Give them a proper prior, such as a Normal."
            )


def check_resolved(structure: Structure, mode: np.ndarray, root: np.ndarray) -> None:
    """Raise if the posterior is narrower than rounding error, as when a fit is perfect."""
    pinned = structure.head[np.diagonal(root) < 1e-14 * np.abs(mode[structure.head])]
    if len(pinned):
        raise ImproperPosteriorError(
            "The posterior is improper: the predictors fit the outcomes exactly, so the noise "
            f"collapses to zero and pins down {structure.label(pinned[0])}. Remove the predictor "
            "that the outcome was computed from."
        )


def _unweighted_gram(target: Target, coordinates: np.ndarray) -> np.ndarray:
    """The mean over rows of x x', for the columns of `coordinates`."""
    structure, total, first = target.structure, 0, 0
    for likelihood, like in zip(structure.likelihoods, target.weights, strict=True):
        design = likelihood.design
        is_diagonal = np.array([k == m for k, m in weight_pairs(len(design.is_shared))])
        weights = np.broadcast_to(is_diagonal[:, None] / design.rows, like.shape)
        mixing = structure.mixing[first : (first := first + design.columns)][:, coordinates]
        total = total + dense(mixing.T @ (design.gram(weights) @ mixing))
    return np.asarray(total)
