"""Models with a hundred thousand rows or more."""

from functools import partial

import numpy as np
import pandas as pd
import pymc as pm

from pymc_biwls.benchmark.data import design_matrix, load, simulated_design
from pymc_biwls.benchmark.regressions import LARGE, PRIOR_SD, Case, plain_regression, simulated

TALL = "tall"


def _rare_events() -> pm.Model:
    """About one outcome in a thousand is a 1."""
    X, eta, rng = simulated_design(1_000_000, 20)
    return plain_regression("logistic", X, rng.logistic(size=len(X)) < eta - eta.mean() - 7.5)


def _flights() -> pm.Model:
    """Whether a flight arrives more than 15 minutes late."""
    columns = ["arr_delay", "month", "carrier", "origin", "dep_time", "distance"]
    table = load("nycflights13", "flights")[columns].astype({"month": "category"})
    is_late = table["arr_delay"].to_numpy() > 15
    return plain_regression("logistic", design_matrix(table[columns[1:]]), is_late)


def _survey(rows: int = 500_000, regions: int = 50) -> pm.Model:
    """Regions of very unequal size, each with an effect."""
    X, eta, rng = simulated_design(rows, 10)
    region = pd.factorize(rng.choice(regions, rows, p=rng.dirichlet(np.ones(regions))))[0]
    y = rng.logistic(size=rows) < eta + rng.normal(0, 0.4, regions)[region]
    with pm.Model() as model:
        effects = pm.Normal("effects", 0, pm.HalfNormal("scale"), shape=regions)
        beta = pm.Normal("beta", 0, PRIOR_SD, shape=X.shape[1])
        pm.Bernoulli("y", logit_p=X @ beta + effects[region], observed=y)
    return model


TALL_MODELS = {
    "tall-logistic": Case(TALL, partial(simulated, "logistic", 100_000, 20)),
    "tall-poisson": Case(TALL, partial(simulated, "poisson", 100_000, 20)),
    "flights": Case(TALL, _flights),
    "survey": Case(LARGE, _survey),
    "rare-events": Case(LARGE, _rare_events),
    "million-poisson": Case(LARGE, partial(simulated, "poisson", 1_000_000, 30)),
}
