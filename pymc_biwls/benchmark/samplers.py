"""The samplers that are compared. Each runs a model once and reports its draws and its time."""

import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
from pymc.blocking import DictToArrayBijection
from xarray import DataTree

from pymc_biwls import BIWLSMetropolis, sample
from pymc_biwls.compat import run_convergence_checks

TUNE = 1000
"""PyMC's default, which its own samplers and NumPyro get. The others have their own."""

# PyMC's clock counts a fresh worker's imports and loading, which no other sampler's does.
_START_METHOD = "fork" if sys.platform == "linux" else None


class Settings(NamedTuple):
    draws: int = 1000
    chains: int = 2
    cores: int = 2
    cap: float = 60.0
    """Seconds of sampling after which a peer is stopped."""


class Outcome(NamedTuple):
    posterior: dict[str, np.ndarray] | None
    """None if the run was stopped at the cap."""
    seconds: float
    """From the mode search or the warm-up to the last draw, without building a DataTree."""
    accept: float = np.nan


class NotApplicable(Exception):
    """The sampler is not meant for this model."""


def _outcome(idata: DataTree, model: pm.Model, seconds: float) -> Outcome:
    stats = idata["sample_stats"]
    rate = next(stats[x] for x in ("accepted", "acceptance_rate", "mean_tree_accept") if x in stats)
    draws = {rv.name: np.asarray(idata["posterior"][rv.name]) for rv in model.free_RVs}
    return Outcome(draws, seconds, float(rate.mean()))


def _through_pm_sample(
    make_step: Callable[[pm.Model], Any], model: pm.Model, settings: Settings, seed: int
) -> Outcome:
    step = make_step(model)
    times: list[float] = []

    def stop_at_cap(trace: Any, draw: Any) -> None:
        times.append(time.perf_counter())
        if times[-1] - times[0] > settings.cap:
            raise TimeoutError

    is_ours = isinstance(step, BIWLSMetropolis)
    try:
        idata = pm.sample(
            settings.draws,
            step=step,
            chains=settings.chains,
            cores=settings.cores,
            random_seed=seed,
            nuts_sampler="pymc",
            mp_ctx=_START_METHOD,
            callback=None if is_ours and step.posterior.options.proposal == "auto" else stop_at_cap,
            quiet=True,
            model=model,
        )
    except TimeoutError:
        return Outcome(None, settings.cap)
    search = step.posterior.search_seconds if is_ours else 0.0
    return _outcome(idata, model, idata["posterior"].attrs["sampling_time"] + search)


def _compiled_chains(model: pm.Model, settings: Settings, seed: int) -> Outcome:
    options = {"chains": settings.chains, "cores": settings.cores, "random_seed": seed}
    idata = sample(settings.draws, quiet=True, model=model, **options)  # type: ignore[arg-type]
    return _outcome(idata, model, idata["posterior"].attrs["sampling_time"])


def tuned_random_walk(model: pm.Model) -> pm.Metropolis:
    """One block, with the posterior's covariance times 2.38² / d: what a long tuning would find.

    The covariance comes from a pilot run whose time is not counted, which favours the random walk.
    """
    options = {"idata_kwargs": {"include_transformed": True}, "compute_convergence_checks": False}
    pilot = sample(chains=2, random_seed=0, quiet=True, model=model, **options)  # type: ignore[arg-type]
    draws = np.hstack(
        [np.asarray(pilot["posterior"][x.name]).reshape(2000, -1) for x in model.value_vars]
    )
    covariance = np.atleast_2d(np.cov(draws.T)) * 2.38**2 / draws.shape[1]
    return pm.Metropolis(S=covariance, blocked=True, model=model)


def _nutpie(adaptation: str, model: pm.Model, settings: Settings, seed: int) -> Outcome:
    import nutpie

    compiled = nutpie.compile_pymc_model(model)
    began = time.perf_counter()
    run = nutpie.sample(
        compiled,
        draws=settings.draws,
        chains=settings.chains,
        cores=settings.cores,
        seed=seed,
        adaptation=adaptation,
        progress_bar=False,
        blocking=False,
    )
    try:
        run._sampler.wait(settings.cap)  # the public `wait` goes on to build the DataTree
    except TimeoutError:
        run.cancel()
        return Outcome(None, settings.cap)
    seconds, idata = time.perf_counter() - began, run.wait()
    run_convergence_checks(idata, model)  # pm.sample would, and the other samplers' calls do
    return _outcome(idata, model, seconds)


def _in_threads(
    chain: Callable[[int], tuple], settings: Settings
) -> tuple[list[tuple] | None, float]:
    began = time.perf_counter()
    try:
        with ThreadPoolExecutor(settings.cores) as pool:
            return list(pool.map(chain, range(settings.chains))), time.perf_counter() - began
    except TimeoutError:
        return None, settings.cap


def _within_cap(cap: float, count: int) -> Iterator[None]:
    began = time.perf_counter()
    for _ in range(count):
        if time.perf_counter() - began > cap:
            raise TimeoutError
        yield


def _plain_logistic(model: pm.Model) -> Any:
    layout = BIWLSMetropolis(model=model).posterior.layout
    family, has_normals = layout.parts[0].family, layout.structure.priors.precision.all()
    is_plain = len(model.basic_RVs) == 2 and has_normals and not model.potentials
    if (family.name, family.link) != ("Bernoulli", "logit") or not is_plain:
        raise NotApplicable
    return layout


def _numpyro_dense(model: pm.Model, settings: Settings, seed: int) -> Outcome:
    """Compiled ahead, in runs of 10 iterations, so that neither tracing nor Python is timed."""
    _plain_logistic(model)
    import jax
    from numpyro.infer import NUTS
    from pymc.sampling.jax import get_jaxified_logp

    start = DictToArrayBijection.map(model.initial_point())
    shape = model.initial_point()[model.value_vars[0].name].shape
    logp = get_jaxified_logp(model)
    kernel = NUTS(potential_fn=lambda x: -logp([x.reshape(shape)]), dense_mass=True)
    keys = jax.random.split(jax.random.PRNGKey(seed), settings.chains)
    states = [
        kernel.init(key, TUNE, start.data + jax.random.uniform(key, start.data.shape) - 0.5)
        for key in keys
    ]

    def iterate(state: Any, _: None) -> tuple:
        state = kernel.sample(state, (), {})
        return state, (state.z, state.accept_prob)

    advance = jax.jit(lambda state: jax.lax.scan(iterate, state, length=10))
    jax.block_until_ready(advance(advance(states[0])[0]))

    def chain(number: int) -> tuple:
        state, parts = states[number], []
        for _ in _within_cap(settings.cap, (TUNE + settings.draws) // 10):
            state, part = jax.block_until_ready(advance(state))
            parts.append(part)
        return tuple(np.concatenate(column)[TUNE:] for column in zip(*parts, strict=True))

    chains, seconds = _in_threads(chain, settings)
    if chains is None:
        return Outcome(None, seconds)
    draws, accept = map(np.array, zip(*chains, strict=True))
    return Outcome({model.free_RVs[0].name: draws}, seconds, float(accept.mean()))


def _polya_gamma(model: pm.Model, settings: Settings, seed: int) -> Outcome:
    """Polson, Scott and Windle's Gibbs sampler, on merged rows and with a short burn-in."""
    from polyagamma import random_polyagamma

    layout, burn_in = _plain_logistic(model), 100
    structure, design = layout.structure, layout.parts[0].design.stored()
    prior_precision = np.diag(structure.priors.precision)
    if layout.mixing[:, [structure.size]].nnz:
        raise NotApplicable
    columns = np.hstack([design.dense.matrix()[:, : design.rows].T, design.sparse[0].toarray()])
    X = columns @ layout.mixing[:, : structure.size].toarray()
    counts, y = design.outcomes.matrix()[:, : design.rows]
    pull = X.T @ (counts * (y - 0.5)) + prior_precision @ structure.priors.mean

    def chain(number: int) -> tuple:
        rng, draws = np.random.default_rng([seed, number]), [np.zeros(structure.size)]
        for _ in _within_cap(settings.cap, burn_in + settings.draws):
            half = X * np.sqrt(random_polyagamma(counts, X @ draws[-1], random_state=rng))[:, None]
            precision = half.T @ half + prior_precision
            noise = np.linalg.cholesky(precision) @ rng.standard_normal(structure.size)
            draws.append(np.linalg.solve(precision, pull + noise))
        return tuple(draws[-settings.draws :])

    chains, seconds = _in_threads(chain, settings)
    return Outcome(chains and {model.free_RVs[0].name: np.array(chains)}, seconds, 1.0)  # type: ignore[arg-type]


SAMPLERS: dict[str, Callable[[pm.Model, Settings, int], Outcome]] = {
    "sample": _compiled_chains,
    "biwls": partial(_through_pm_sample, lambda model: BIWLSMetropolis(model=model)),
    "gamerman": partial(
        _through_pm_sample, lambda model: BIWLSMetropolis(proposal="gamerman", model=model)
    ),
    "metropolis": partial(_through_pm_sample, lambda model: pm.Metropolis(model=model)),
    "metropolis-block": partial(_through_pm_sample, tuned_random_walk),
    "nuts": partial(_through_pm_sample, lambda model: None),
    "nutpie": partial(_nutpie, "diag"),
    "nutpie-low-rank": partial(_nutpie, "low_rank"),
    "numpyro-dense": _numpyro_dense,
    "polya-gamma": _polya_gamma,
}
OURS = ("sample", "biwls", "gamerman")
NUTS_SAMPLERS = ("nuts", "nutpie", "nutpie-low-rank", "numpyro-dense")
PACKAGES = {
    "nutpie": "nutpie",
    "nutpie-low-rank": "nutpie",
    "numpyro-dense": "numpyro",
    "polya-gamma": "polyagamma",
}
