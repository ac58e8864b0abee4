"""The benchmark's mixed models and smooths."""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from scipy.interpolate import BSpline

from pymc_biwls.benchmark.data import design_matrix, load, simulated_design
from pymc_biwls.benchmark.regressions import LARGE, MIXED, Case


def effects(name: str, size: int, centred: bool) -> pt.TensorVariable:
    scale = pm.HalfNormal(f"{name}_sigma", 2)
    if centred:
        return pm.Normal(name, 0, scale, shape=size)
    return scale * pm.Normal(f"{name}_z", shape=size)


def _predictor(
    X: np.ndarray, factors: Mapping[str, np.ndarray], centred: bool
) -> pt.TensorVariable:
    eta = X @ pm.Normal("beta", 0, 5, shape=X.shape[1])
    for name, labels in factors.items():
        index, levels = pd.factorize(labels)
        eta += effects(name, len(levels), centred)[index]
    return eta


def _logistic(
    package: str,
    name: str,
    success: str,
    fixed: list[str],
    groups: list[str],
    centred: bool = False,
) -> pm.Model:
    table = load(package, name)
    with pm.Model() as model:
        eta = _predictor(design_matrix(table[fixed]), {x: table[x] for x in groups}, centred)
        pm.Bernoulli("y", logit_p=eta, observed=table.eval(success).to_numpy(dtype=int))
    return model


def small_groups(groups: int = 1000, centred: bool = False) -> pm.Model:
    """Simulated groups of six binary outcomes, with scale 1."""
    X, eta, rng = simulated_design(6 * groups, 3)
    group = np.repeat(np.arange(groups), 6)
    y = rng.logistic(size=len(X)) < eta + rng.standard_normal(groups)[group]
    with pm.Model() as model:
        pm.Bernoulli("y", logit_p=_predictor(X, {"group": group}, centred), observed=y)
    return model


def _ticks(centred: bool = False) -> pm.Model:
    """Nested effects and one for each row."""
    table = load("lme4", "grouseticks").astype({"YEAR": str})
    factors = {name.lower(): table[name] for name in ("LOCATION", "BROOD", "INDEX")}
    with pm.Model() as model:
        eta = _predictor(design_matrix(table[["YEAR", "HEIGHT"]]), factors, centred)
        pm.Poisson("y", pt.exp(eta), observed=table["TICKS"].to_numpy())
    return model


def _sleep(centred: bool = False) -> pm.Model:
    """Correlated intercepts and slopes."""
    table = load("lme4", "sleepstudy")
    subject, days = pd.factorize(table["Subject"])[0], table["Days"].to_numpy()
    with pm.Model() as model:
        beta = pm.Normal("beta", [250, 0], [100, 20])
        factor, _, _ = pm.LKJCholeskyCov(
            "factor", n=2, eta=2, sd_dist=pm.HalfNormal.dist(30, shape=2)
        )
        if centred:
            effects = pm.MvNormal("effects", np.zeros(2), chol=factor, shape=(18, 2))
        else:
            effects = pm.Normal("z", shape=(18, 2)) @ factor.T
        mean = beta[0] + effects[subject, 0] + (beta[1] + effects[subject, 1]) * days
        pm.Normal("y", mean, pm.HalfNormal("sigma", 50), observed=table["Reaction"].to_numpy())
    return model


def _smooth(centred: bool = False) -> pm.Model:
    """Cubic B-splines whose coefficients are a random walk."""
    table = load("MASS", "mcycle")
    basis = BSpline.design_matrix(table["times"], np.linspace(-9, 69, 27), 3).toarray()
    with pm.Model() as model:
        steps = effects("steps", basis.shape[1] - 1, centred)
        walk = pt.concatenate([pm.Normal("first", 0, 5, shape=1), steps]).cumsum()
        pm.Normal("y", basis @ walk, pm.HalfNormal("sigma", 2), observed=table["accel"] / 50)
    return model


def eight_schools(centred: bool = False) -> pm.Model:
    """Rubin's (1981) coaching effects, whose scale is near zero."""
    with pm.Model() as model:
        mu, tau = pm.Normal("mu", 0, 5), pm.HalfCauchy("tau", 5)
        theta = (
            pm.Normal("theta", mu, tau, shape=8) if centred else mu + tau * pm.Normal("z", shape=8)
        )
        errors, estimates = [15, 10, 16, 11, 9, 11, 10, 18], [28, 8, -3, 7, -1, 1, 18, 12]
        pm.Normal("y", theta, errors, observed=estimates)
    return model


def _horseshoe() -> pm.Model:
    table = load("ISLR", "Hitters")
    y = np.log(table.pop("Salary").to_numpy())
    X = design_matrix(table)[:, 1:]
    with pm.Model() as model:
        overall, local = pm.HalfCauchy("overall", 0.1), pm.HalfCauchy("local", 1, shape=X.shape[1])
        beta = pm.Normal("z", shape=X.shape[1]) * local * overall
        pm.Normal(
            "y", pm.Normal("intercept", 0, 10) + X @ beta, pm.HalfNormal("sigma", 2), observed=y
        )
    return model


def _both_ways(build: Callable, group: str = MIXED) -> Case:
    return Case(group, build, partial(build, centred=True))


MIXED_MODELS = {
    "bacteria": _both_ways(
        partial(_logistic, "MASS", "bacteria", "y == 'y'", ["trt", "week"], ["ID"])
    ),
    "contraception": _both_ways(
        partial(
            _logistic,
            "mlmRev",
            "Contraception",
            "use == 'Y'",
            ["livch", "age", "urban"],
            ["district"],
        )
    ),
    "verbagg": _both_ways(
        partial(
            _logistic,
            "lme4",
            "VerbAgg",
            "r2 == 'Y'",
            ["Anger", "Gender", "btype", "situ"],
            ["id", "item"],
        )
    ),
    "small-groups": _both_ways(small_groups),
    "ticks": _both_ways(_ticks),
    "sleep": _both_ways(_sleep),
    "smooth": _both_ways(_smooth),
    "eight-schools": _both_ways(eight_schools),
    "horseshoe": Case(MIXED, _horseshoe),
    "insteval": _both_ways(
        partial(_logistic, "lme4", "InstEval", "y > 3", ["service"], ["s", "d"]), LARGE
    ),
    "many-groups": _both_ways(partial(small_groups, 30_000), LARGE),
}
