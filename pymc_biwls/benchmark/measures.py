"""Efficiency and agreement of draws, which are arrays of (chain, draw, parameter)."""

from collections.abc import Mapping

import arviz_stats
import numpy as np

_AXES = {"chain_axis": 0, "draw_axis": 1}


def flattened(posterior: Mapping[str, np.ndarray]) -> np.ndarray:
    return np.concatenate(
        [x.reshape(*x.shape[:2], -1) for x in posterior.values()], axis=-1, dtype=float
    )


def diagnostics(draws: np.ndarray) -> dict[str, float]:
    """The worst parameter's bulk ESS, tail ESS and R-hat. A chain that never moved has no ESS."""
    if (np.ptp(draws, axis=1) == 0).all(axis=-1).any():
        return {"bulk_ess": 0.0, "tail_ess": 0.0, "r_hat": np.inf}
    draws = draws[..., np.ptp(draws, axis=(0, 1)) > 0]  # such as a correlation matrix's diagonal
    return {
        "bulk_ess": arviz_stats.ess(draws, method="bulk", **_AXES).min(),
        "tail_ess": arviz_stats.ess(draws, method="tail", prob=(0.05, 0.95), **_AXES).min(),
        "r_hat": arviz_stats.rhat(draws, **_AXES).max(),
    }


def disagreement(draws: np.ndarray, reference: np.ndarray) -> float:
    """The largest difference in a mean, variance or 2.5% tail, in Monte Carlo errors.

    For the same posterior this is about the largest of as many standard Normal numbers: 3 or 4.
    """
    varies = np.ptp(reference, axis=(0, 1)) > 0
    draws, reference = draws[..., varies], reference[..., varies]
    pooled = np.concatenate([x.reshape(-1, x.shape[-1]) for x in (draws, reference)])
    centre, (low, high) = pooled.mean(axis=0), np.quantile(pooled, [0.025, 0.975], axis=0)
    scores = []
    for statistic in (
        lambda x: x,
        lambda x: (x - centre) ** 2,
        lambda x: x < low,
        lambda x: x > high,
    ):
        a, b = statistic(draws).astype(float), statistic(reference).astype(float)
        # One variance for both, as they have if they agree: a tail that one run missed has none.
        inverse_ess = sum(1 / arviz_stats.ess(x, method="mean", **_AXES) for x in (a, b))
        error = np.sqrt(statistic(pooled).var(axis=0) * inverse_ess)
        scores.append(np.abs(a.mean(axis=(0, 1)) - b.mean(axis=(0, 1))) / error)
    return float(np.nanmax(scores))
