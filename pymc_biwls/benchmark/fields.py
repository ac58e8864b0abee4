"""The benchmark's time series, maps and Gaussian processes."""

from collections.abc import Callable
from functools import partial

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import scipy.sparse as sp
from scipy.interpolate import BSpline
from scipy.spatial import Delaunay

from pymc_biwls.benchmark.data import design_matrix, load
from pymc_biwls.benchmark.regressions import LARGE, Case

FIELDS = "fields"


def _autoregression(
    rho: pt.TensorVariable, sigma: pt.TensorVariable, first_sd: float, length: int, centred: bool
) -> pt.TensorVariable:
    if centred:
        return pm.AR("trend", rho, sigma, init_dist=pm.Normal.dist(0, first_sd), shape=length)
    z = pm.Normal("z", shape=length)
    later = pytensor.scan(
        lambda noise, last, rho, sigma: rho * last + sigma * noise,
        sequences=[z[1:]],
        outputs_info=[first_sd * z[0]],
        non_sequences=[rho, sigma],
        return_updates=False,
    )
    return pt.concatenate([first_sd * z[:1], later])


def seat_belts(centred: bool = False) -> pm.Model:
    """Monthly deaths of drivers, with a season, a change of law and an AR(1) trend."""
    table = load("datasets", "Seatbelts")
    with pm.Model() as model:
        rho, sigma = pm.Uniform("rho", -1, 1), pm.HalfNormal("sigma", 0.2)
        eta = _autoregression(rho, sigma, 0.3, len(table), centred)
        eta += pm.ZeroSumNormal("season", 0.3, shape=12)[np.arange(len(table)) % 12]
        eta += pm.Normal("a", 5, 1) + pm.Normal("law") * table["law"].to_numpy()
        pm.Poisson("y", pt.exp(eta), observed=table["DriversKilled"].to_numpy())
    return model


def long_series(length: int = 100_000, centred: bool = False) -> pm.Model:
    """Simulated counts over an AR(1) trend."""
    rng, trend = np.random.default_rng(0), np.zeros(length)
    for t in range(1, length):
        trend[t] = 0.9 * trend[t - 1] + 0.2 * rng.standard_normal()
    with pm.Model() as model:
        rho, sigma = pm.Uniform("rho", -1, 1), pm.HalfNormal("sigma")
        eta = pm.Normal("a", 0, 5) + _autoregression(rho, sigma, 0.5, length, centred)
        pm.Poisson("y", pt.exp(eta), observed=rng.poisson(np.exp(2 + trend)))
    return model


def _walk(
    name: str, scale: pt.TensorVariable, first: tuple, length: int, centred: bool
) -> pt.TensorVariable:
    if centred:
        return pm.GaussianRandomWalk(name, 0, scale, init_dist=pm.Normal.dist(*first), shape=length)
    steps = scale * pm.Normal(f"{name}_z", shape=length - 1)
    return pt.concatenate([pm.Normal(f"{name}_first", *first, shape=1), steps]).cumsum()


def nile(centred: bool = False) -> pm.Model:
    """A local level."""
    flow = load("datasets", "Nile")["value"].to_numpy()
    with pm.Model() as model:
        level = _walk("level", pm.HalfNormal("step", 100), (1000, 500), len(flow), centred)
        pm.Normal("y", level, pm.HalfNormal("noise", 200), observed=flow)
    return model


def _gas(centred: bool = False) -> pm.Model:
    """A second-order walk and a drifting quarterly season."""
    y = np.log(load("datasets", "UKgas")["value"].to_numpy())
    with pm.Model() as model:
        bend, drift = pm.HalfNormal("bend", 0.05), pm.HalfNormal("drift", 0.2)
        if centred:
            start = pm.Normal.dist(5, 1, shape=2)
            trend = pm.AR("trend", [2.0, -1.0], bend, init_dist=start, shape=len(y))
        else:
            trend = pm.Normal("a", 5, 1) + _walk("slope", bend, (0, 1), len(y), False).cumsum()
        start = pm.Normal.dist(0, 1, shape=3)
        season = pm.AR("season", [-1.0] * 3, drift, init_dist=start, shape=len(y))
        pm.Normal("y", trend + season, pm.HalfNormal("noise", 0.2), observed=y)
    return model


def _volatility(centred: bool = False) -> pm.Model:
    """Daily returns, whose log variance is an AR(1)."""
    returns = load("MASS", "SP500").iloc[:, -1].to_numpy()
    with pm.Model() as model:
        rho, sigma = pm.Uniform("rho", -1, 1), pm.HalfNormal("sigma", 0.5)
        h = pm.Normal("mean", 0, 2) + _autoregression(rho, sigma, 1.0, len(returns), centred)
        pm.Normal("y", 0, pt.exp(h / 2), observed=returns)
    return model


def bramble_lattice(side: int = 14) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The count of canes in each cell, the matrix of neighbours, and each cell's easting."""
    table, cell = load("boot", "brambles"), np.indices((side, side)).reshape(2, -1).T
    neighbours = (abs(cell[:, None] - cell).sum(-1) == 1).astype(int)
    counts = np.histogram2d(table["x"], table["y"], side)[0].ravel().astype(int)
    return counts, neighbours, (cell[:, 0] - cell[:, 0].mean()) / cell[:, 0].std()


def _on_brambles(field: Callable[[np.ndarray], pt.TensorVariable]) -> pm.Model:
    counts, neighbours, x = bramble_lattice()
    with pm.Model() as model:
        eta = pm.Normal("b0") + pm.Normal("b1") * x + field(neighbours)
        pm.Poisson("y", counts.mean() * pt.exp(eta), observed=counts)
    return model


def _bym2(neighbours: np.ndarray) -> pt.TensorVariable:
    laplacian = np.diag(neighbours.sum(1)) - neighbours
    variance = np.exp(np.log(np.diag(np.linalg.pinv(laplacian, 1e-10))).mean())
    rho = pm.Beta("rho", 0.5, 0.5)
    smooth, rough = pm.ICAR("phi", W=neighbours), pm.Normal("theta", shape=len(neighbours))
    return pm.HalfNormal("sigma") * (pt.sqrt(rho / variance) * smooth + pt.sqrt(1 - rho) * rough)


def _car(neighbours: np.ndarray, centred: bool = False) -> pt.TensorVariable:
    alpha, tau, zeros = pm.Beta("alpha", 1, 1), pm.Gamma("tau", 2, 2), np.zeros(len(neighbours))
    field = pm.CAR("phi", mu=zeros, W=neighbours, alpha=alpha, tau=tau if centred else 1.0)
    return field if centred else field / pt.sqrt(tau)


def _leroux(neighbours: np.ndarray, centred: bool = False) -> pt.TensorVariable:
    rho, sigma = pm.Beta("rho", 1, 1), pm.HalfNormal("sigma", 2)
    precision = rho * (np.diag(neighbours.sum(1)) - neighbours) + (1 - rho) * np.eye(
        len(neighbours)
    )
    field = pm.MvNormal("phi", 0, tau=precision / sigma**2 if centred else precision)
    return field if centred else sigma * field


def areas(count: int = 2000) -> pm.Model:
    """Simulated counts on a Delaunay graph, under a BYM prior written with its edges."""
    rng = np.random.default_rng(0)
    places, x = rng.uniform(0, np.sqrt(count), (count, 2)), rng.standard_normal(count)
    start, others = Delaunay(places).vertex_neighbor_vertices
    edges = sp.triu(sp.csr_array((np.ones(len(others)), others, start)), format="coo")
    waves = rng.normal(0, 0.5 * rng.exponential(size=100), (2, 100))
    risk = np.cos(places @ waves + rng.uniform(0, 7, 100)).sum(1) / 15 + 0.2 * rng.standard_normal(
        count
    )
    expected = rng.gamma(4, 3, count)
    with pm.Model() as model:
        phi = pm.Flat("phi", shape=count)
        pm.Potential("neighbours", -0.5 * pt.sum((phi[edges.row] - phi[edges.col]) ** 2))
        pm.Potential("zero sum", pm.logp(pm.Normal.dist(0, 0.001 * count), phi.sum()))
        eta = pm.Normal("b0") + pm.Normal("b1") * x + pm.HalfNormal("smooth") * phi
        eta += pm.HalfNormal("rough") * pm.Normal("theta", shape=count)
        pm.Poisson(
            "y", expected * pt.exp(eta), observed=rng.poisson(expected * np.exp(0.3 * x + risk))
        )
    return model


def pima_gp(centred: bool = False) -> pm.Model:
    table = load("MASS", "Pima.tr").iloc[:100]
    with pm.Model() as model:
        kernel = pm.gp.cov.Matern52(2, ls=pm.Gamma("length", 4, 2))
        process = pm.gp.Latent(cov_func=pm.HalfNormal("amplitude", 2) ** 2 * kernel)
        X = design_matrix(table[["glu", "bmi"]])[:, 1:]
        f = process.prior("f", X=X, reparameterize=not centred)
        pm.Bernoulli("y", logit_p=f, observed=(table["type"] == "Yes").to_numpy())
    return model


def pedigree(size: int = 1000, centred: bool = False) -> pm.Model:
    """A simulated trait with one record for each animal, over ten generations."""
    rng, kinship, generation = np.random.default_rng(0), np.eye(size), size // 10
    for child in range(generation, size):
        parents = rng.choice(generation, 2, replace=False) + (child // generation - 1) * generation
        kinship[child, :child] = kinship[:child, child] = kinship[parents, :child].mean(axis=0)
        kinship[child, child] = 1 + kinship[*parents] / 2
    root = np.linalg.cholesky(kinship)
    y = 10 + 0.8 * root @ rng.standard_normal(size) + rng.standard_normal(size)
    with pm.Model() as model:
        genetic = pm.HalfNormal("genetic", 2)
        if centred:
            merit = pm.MvNormal("merit", 0, chol=genetic * root)
        else:
            merit = genetic * (root @ pt.as_tensor(pm.Normal("z", shape=size)))
        pm.Normal("y", pm.Normal("mean", 10, 5) + merit, pm.HalfNormal("noise", 2), observed=y)
    return model


def _penalised_spline() -> pm.Model:
    """Yearly counts of discoveries, with a second-difference penalty on 30 B-splines."""
    counts = load("datasets", "discoveries")["value"].to_numpy()
    basis = BSpline.design_matrix(np.linspace(3, 30, len(counts)), np.arange(34), 3).toarray()
    differences = np.diff(np.eye(30), 2, axis=0)
    with pm.Model() as model:
        precision = differences.T @ differences / pm.HalfNormal("sigma", 0.5) ** 2 + 0.01 * np.eye(
            30
        )
        pm.Poisson("y", pt.exp(basis @ pm.MvNormal("b", 0, tau=precision)), observed=counts)
    return model


def crossed(rows: int = 200_000) -> pm.Model:
    """Simulated binary outcomes: ten for each person, and forty for each item."""
    rng = np.random.default_rng(0)
    levels = {"person": rows // 10, "item": rows // 40}
    index = {name: rng.integers(count, size=rows) for name, count in levels.items()}
    truth = sum(0.7 * rng.standard_normal(levels[name])[index[name]] for name in levels)
    with pm.Model() as model:
        eta = pm.Normal("a", 0, 2)
        for name, count in levels.items():
            eta += pm.HalfNormal(f"{name}_sigma") * pm.Normal(name, shape=count)[index[name]]
        pm.Bernoulli("y", logit_p=eta, observed=rng.logistic(size=rows) < truth)
    return model


def _both_ways(build: Callable, group: str = FIELDS) -> Case:
    return Case(group, build, partial(build, centred=True))


FIELD_MODELS = {
    "seat-belts": _both_ways(seat_belts),
    "nile": _both_ways(nile),
    "gas": _both_ways(_gas),
    "volatility": _both_ways(_volatility),
    "bym2": Case(FIELDS, partial(_on_brambles, _bym2)),
    "car": _both_ways(lambda centred=False: _on_brambles(partial(_car, centred=centred))),
    "leroux": _both_ways(lambda centred=False: _on_brambles(partial(_leroux, centred=centred))),
    "areas": Case(FIELDS, areas),
    "pima-gp": _both_ways(pima_gp),
    "pedigree": _both_ways(pedigree),
    "p-spline": Case(FIELDS, _penalised_spline),
    "long-series": _both_ways(long_series, LARGE),
    "many-areas": Case(LARGE, partial(areas, 20_000)),
    "crossed": Case(LARGE, crossed),
}
