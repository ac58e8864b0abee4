"""Models with a hundred thousand rows or more."""

from functools import partial

import numpy as np
import pandas as pd
import pymc as pm

from pymc_biwls.benchmark.data import design_matrix, load, simulated_design
from pymc_biwls.benchmark.regressions import LARGE, Case, simulated_logistic

TALL = "tall"


def simulated_poisson(rows: int, columns: int) -> pm.Model:
    X, eta, rng = simulated_design(rows, columns)
    with pm.Model() as model:
        mean = pm.math.exp(X @ pm.Normal("beta", 0, 5, shape=columns))
        pm.Poisson("y", mean, observed=rng.poisson(np.exp(eta)))
    return model


def _logistic(X: np.ndarray, y: np.ndarray) -> pm.Model:
    with pm.Model() as model:
        pm.Bernoulli("y", logit_p=X @ pm.Normal("beta", 0, 5, shape=X.shape[1]), observed=y)
    return model


def _rare_events() -> pm.Model:
    """About one outcome in a thousand is a 1."""
    X, eta, rng = simulated_design(1_000_000, 20)
    return _logistic(X, rng.logistic(size=len(X)) < eta - eta.mean() - 7.5)


def _flights() -> pm.Model:
    """Whether a flight arrives more than 15 minutes late."""
    columns = ["arr_delay", "month", "carrier", "origin", "dep_time", "distance"]
    table = load("nycflights13", "flights")[columns].astype({"month": "category"})
    return _logistic(design_matrix(table[columns[1:]]), table["arr_delay"].to_numpy() > 15)


def _survey(rows: int = 500_000, regions: int = 50) -> pm.Model:
    """Regions of very unequal size, each with an effect."""
    X, eta, rng = simulated_design(rows, 10)
    region = pd.factorize(rng.choice(regions, rows, p=rng.dirichlet(np.ones(regions))))[0]
    y = rng.logistic(size=rows) < eta + rng.normal(0, 0.4, regions)[region]
    with pm.Model() as model:
        effects = pm.Normal("effects", 0, pm.HalfNormal("scale"), shape=regions)
        beta = pm.Normal("beta", 0, 5, shape=X.shape[1])
        pm.Bernoulli("y", logit_p=X @ beta + effects[region], observed=y)
    return model


TALL_MODELS = {
    "tall-logistic": Case(TALL, partial(simulated_logistic, 100_000, 20)),
    "tall-poisson": Case(TALL, partial(simulated_poisson, 100_000, 20)),
    "flights": Case(TALL, _flights),
    "survey": Case(LARGE, _survey),
    "rare-events": Case(LARGE, _rare_events),
    "million-poisson": Case(LARGE, partial(simulated_poisson, 1_000_000, 30)),
}
