"""Simulation-based calibration through `sample`, with default settings and the warm-up included.

Parameters and data are drawn from the prior. If the posterior is right, the rank of each true
parameter among its draws is uniform.
"""

import argparse
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pymc as pm
import scipy.stats
from matplotlib.figure import Figure

import pymc_biwls
from pymc_biwls.benchmark.runner import silence
from tests.fields import LATTICE, TWICE
from tests.prior_draws import prior_draws
from tests.tall import force_sampled_test

KEPT, THINNING, BINS = 99, 4, 10
GRID = np.linspace(-1, 1, 48)


def regression(rows, likelihood, dtype=int):
    x = np.random.default_rng(0).standard_normal(rows)
    with pm.Model() as model:
        likelihood(pm.Normal("slope", 0, 1.5) * x, pm.Data("observed", np.zeros(rows, dtype=dtype)))
    return model


def logistic(eta, y):
    pm.Bernoulli("y", logit_p=pm.Normal("intercept", 0, 2.5) + eta, observed=y)


def rare_event(eta, y):
    pm.Bernoulli("y", logit_p=pm.Normal("intercept", -7, 2) + eta, observed=y)


def count(eta, y):
    mean = pm.math.exp(pm.Normal("intercept", 1, 1) + eta / 2)
    pm.NegativeBinomial("y", mu=mean, alpha=pm.Gamma("alpha", 3, 1), observed=y)


def ordinal(eta, y):
    cuts = pm.Normal("first cut", -1, 1) + pm.math.stack([0, pm.Gamma("gap", 3, 2)])
    pm.OrderedLogistic("y", eta=eta, cutpoints=cuts, observed=y, compute_p=False)


def mixed(eta, y):
    effects = pm.Normal("effects", pm.Normal("intercept"), pm.HalfNormal("scale", 1.5), shape=10)
    pm.Bernoulli("y", logit_p=eta + effects[np.arange(60) % 10], observed=y)


def correlated_slopes(eta, y):
    sds = pm.HalfNormal.dist(shape=2)
    factor = pm.LKJCholeskyCov("factor", n=2, eta=2, sd_dist=sds)[0]
    effects = pm.MvNormal("effects", 0, chol=factor, shape=(8, 2))[np.arange(48) % 8]
    pm.Poisson("y", pm.math.exp(eta / 3 + effects[:, 0] + effects[:, 1] * GRID / 2), observed=y)


def horseshoe(eta, y):
    columns = np.random.default_rng(1).standard_normal((40, 8))
    scales = pm.HalfCauchy("global", 0.2) * pm.HalfCauchy("local", 1, shape=8)
    pm.Normal("y", eta + columns @ (scales * pm.Normal("z", shape=8)), observed=y)


def hsgp(eta, y):
    kernel = pm.gp.cov.Matern52(1, pm.LogNormal("length", -0.5, 0.5))
    process = pm.gp.HSGP(m=[10], c=1.5, cov_func=pm.HalfNormal("amplitude", 1.5) ** 2 * kernel)
    pm.Binomial("y", 3, logit_p=eta + process.prior("f", GRID[:, None]), observed=y)


def robust(eta, y):
    mean, nu = pm.Normal("intercept", 0, 3) + eta, 1 + pm.Exponential("nu", 0.5)
    pm.StudentT("y", nu=nu, mu=mean, sigma=pm.LogNormal("sigma", -1, 0.5), observed=y)


# One Gamma(0.5) scale in nine is under a fiftieth of its mean.


def autoregression(eta, y):
    rho, scale = pm.Uniform("rho", -1, 1), pm.Gamma("scale", 0.5, 1.5)
    trend = pm.AR("trend", rho, scale, init_dist=pm.Normal.dist(0, 0.5), shape=40)
    pm.Binomial("y", 10, logit_p=eta + trend, observed=y)


def bym2(eta, y):
    rho, scale = pm.Beta("rho", 0.5, 0.5), pm.Gamma("scale", 0.5, 1.5)
    field = pm.math.sqrt(rho / 0.5) * pm.ICAR("phi", W=LATTICE)
    field += pm.math.sqrt(1 - rho) * pm.Normal("theta", shape=12)
    pm.Poisson("y", 5 * pm.math.exp(eta / 3 + scale * field[TWICE]), observed=y)


def process(eta, y):
    kernel = pm.gp.cov.Matern52(1, pm.LogNormal("length", -0.5, 0.5))
    gp = pm.gp.Latent(cov_func=pm.Gamma("amplitude", 0.5, 0.5) ** 2 * kernel)
    pm.Binomial("y", 5, logit_p=eta + gp.prior("f", GRID[::2, None]), observed=y)


def item_response(eta, y):
    item, person = np.arange(90) % 6, np.arange(90) // 6
    gap = pm.Normal("ability", shape=15)[person] - pm.Normal("level", shape=6)[item]
    sharpness = pm.LogNormal("sharpness", 0, 0.5, shape=6)
    pm.Bernoulli("y", logit_p=eta / 3 + sharpness[item] * gap, observed=y)


def saturation(eta, y):
    top = pm.LogNormal("top", 1, pm.HalfNormal("scale", 0.5), shape=6)[np.arange(48) % 6]
    mean = top * (GRID + 1) / (pm.LogNormal("half", -1, 0.5) + GRID + 1)
    pm.Normal("y", eta / 3 + mean, 0.3, observed=y)


def measurement_error(eta, y):
    """The first half of the outcomes are the measurements."""
    truth = pm.Normal("truth", 0, pm.LogNormal("spread", 0, 0.3), shape=20)
    mean = pm.math.concatenate([truth, eta[:20] + pm.Normal("effect") * truth])
    pm.Normal("y", mean, np.repeat([0.5, 1], 20), observed=y)


MODELS = {
    "logistic": partial(regression, 20, logistic),
    "rare event": partial(regression, 500, rare_event),
    "count": partial(regression, 25, count),
    "ordinal": partial(regression, 30, ordinal),
    "mixed": partial(regression, 60, mixed),
    "correlated slopes": partial(regression, 48, correlated_slopes),
    "horseshoe": partial(regression, 40, horseshoe, float),
    "HSGP": partial(regression, 48, hsgp),
    "robust": partial(regression, 8, robust, float),
    "AR": partial(regression, 40, autoregression),
    "BYM2": partial(regression, 24, bym2),
    "process": partial(regression, 24, process),
    "item response": partial(regression, 90, item_response),
    "saturation": partial(regression, 48, saturation, float),
    "measurement error": partial(regression, 40, measurement_error, float),
}


def ranks(name, replications, half):
    """For each parameter (the first, of a vector), the true value's rank in each replication."""
    model, found = MODELS[name](), []
    prior = prior_draws(model, replications, half)
    for seed, (*truths, outcomes) in enumerate(zip(*prior, strict=True), half * replications):
        model.set_data("observed", outcomes)
        with silence():
            posterior = pymc_biwls.sample(
                KEPT * THINNING,
                chains=1,
                random_seed=seed,
                model=model,
                quiet=True,
                compute_convergence_checks=False,
            ).posterior
        row = {}
        for rv, truth in zip(model.free_RVs, truths, strict=True):
            below = (posterior[rv.name].values[0, ::THINNING] < truth).sum(axis=0)
            row[rv.name] = below.flat[0]
            if rv.name == "factor":
                row["off-diagonal"] = below[1]
        found.append(row)
    return pd.DataFrame(found)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replications", type=int, default=1000)
    parser.add_argument("--output", type=Path, default=Path("benchmark-results"))
    parser.add_argument("--models", nargs="+", default=list(MODELS), choices=MODELS)
    parser.add_argument("--sampled", action="store_true", help="force the sampled test of rows")
    options = parser.parse_args()
    # Each model in two halves, which keeps both cores busy to the end
    tasks = [(name, options.replications // 2, half) for name in options.models for half in (0, 1)]
    with ProcessPoolExecutor(
        2, initializer=force_sampled_test if options.sampled else None
    ) as pool:
        halves = list(pool.map(ranks, *zip(*tasks, strict=True)))
    tables = [pd.concat(pair) for pair in zip(halves[::2], halves[1::2], strict=True)]

    figure = Figure(figsize=(10, 1.5 * len(tables)), layout="constrained")
    band = scipy.stats.binom(options.replications, 1 / BINS).interval(0.99)
    p_values = []
    rows = figure.subplots(len(tables), 4, sharey=True, squeeze=False)
    for name, table, row in zip(options.models, tables, rows, strict=True):
        for axes, parameter in zip(row, table, strict=False):
            counts, *_ = axes.hist(table[parameter], BINS, range=(-0.5, KEPT + 0.5), rwidth=0.9)
            p_values.append(scipy.stats.chisquare(counts).pvalue)
            axes.axhspan(*band, color="grey", alpha=0.3)
            axes.set_title(f"{name}: {parameter} (p = {p_values[-1]:.2f})", fontsize=8)
            print(f"{name:20}{parameter:20}p = {p_values[-1]:.3f}")
        for axes in row[table.shape[1] :]:
            axes.remove()
    figure.supxlabel("rank of the true value among 99 draws; the band should hold 99% of the bars")
    options.output.mkdir(parents=True, exist_ok=True)
    figure.savefig(options.output / "calibration.png", dpi=90)
    if min(p_values) < 0.001 / len(p_values):
        sys.exit("Some ranks are not uniform.")


if __name__ == "__main__":
    main()
