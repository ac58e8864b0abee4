"""Workers, threads, caches, interrupts, and what the user is told."""

import _thread
import logging
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import arviz_stats
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

from pymc_biwls import BIWLSMetropolis, sample
from pymc_biwls.chain import Chain
from pymc_biwls.density import layout, row_pass
from pymc_biwls.density.density import Density
from pymc_biwls.families.base import Family, Row
from pymc_biwls.mcmc.held import HeldWalk, Scheme
from pymc_biwls.native import routine
from tests.checks import QUIET, logistic_data, logistic_model, through_pm_sample
from tests.likelihoods import small_model

X, Y = logistic_data()


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_custom_distribution_in_a_fresh_worker(method):
    model = small_model("custom")
    here, there = (through_pm_sample(model, 30, cores=x, mp_ctx=method) for x in (1, 2))
    np.testing.assert_array_equal(here.posterior["slope"], there.posterior["slope"])


def test_without_a_disk_cache(monkeypatch):
    monkeypatch.setattr(routine, "_loaded", {})
    first, second = np.arange(2.0), np.zeros(1)

    @routine.loop
    def add_up(values, total):
        total[0] = values[0] + values[1]

    with pm.pytensorf.pytensor.config.change_flags(numba__cache=False):
        routine.in_order([routine.bind(add_up, first, second)])()
    assert second[0] == 1


def test_an_error_in_a_helper_thread_stops_the_chain():
    class Failing(ThreadPoolExecutor):
        def map(self, function, shards):
            return super().map(lambda shard: 1 / 0, shards)

    posterior = BIWLSMetropolis(model=logistic_model(*logistic_data(150_000, 20))).posterior
    with Failing(2) as helpers, pytest.raises(ZeroDivisionError):
        Density(posterior.layout, {}, helpers).at(np.zeros(20))


def test_cache_keys_follow_pymc_and_a_registered_family(monkeypatch):
    before = routine.source_digest.__wrapped__()
    monkeypatch.setattr(pm, "__version__", "0")
    assert routine.source_digest.__wrapped__() != before

    def key(power):
        family = Family("Mine", "log", lambda eta, y: Row(-(eta**power), [y], {(0, 0): y}))
        return row_pass._family_key(family, 1, 1)

    assert key(2) == key(2) != key(4)


def test_ctrl_c_stops_a_warm_up_inside_compiled_code(fit, monkeypatch):
    """Left alone, each batch of this warm-up would take minutes."""
    monkeypatch.setattr(layout, "_TALL_WORK", np.inf)
    model = logistic_model(*logistic_data(150_000, 20))
    advance, finished = HeldWalk.advance, []

    def endless(chain, draws):
        if draws > 1:  # not the step's trial draw
            chain.scheme = Scheme(fineness=500)
            threading.Timer(0.1, _thread.interrupt_main).start()
            finished.append(advance(chain, 200))
        return advance(chain, draws)

    monkeypatch.setattr(HeldWalk, "advance", endless)
    signal.signal(signal.SIGINT, signal.default_int_handler)  # which a background job lacks
    with pytest.raises((KeyboardInterrupt, ValueError)):
        fit(model, chains=1)
    assert not finished


def test_quiet_is_quiet():
    script = """
import numpy as np, pymc as pm, pymc_biwls
with pm.Model():
    factor, _, _ = pm.LKJCholeskyCov("factor", n=2, eta=2, sd_dist=pm.HalfNormal.dist())
    b = factor @ pm.Normal("z", shape=(2, 4))
    pm.Normal("y", b[0] + b[1] * np.arange(4), observed=np.ones(4))
    pymc_biwls.sample(10, quiet=True)
with pm.Model():
    pm.Normal("y", pm.Normal("b") + pm.Bernoulli("k", 0.5), observed=np.ones(4))
    pymc_biwls.sample(10, tune=10, quiet=True)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


@pytest.mark.parametrize("options", [{}, {"cores": 1}, {"cores": 3}, {"chains": 1}])
def test_as_many_chains_as_pm_sample(options):
    with logistic_model(X, Y):
        ours = sample(10, **options, **QUIET)
        theirs = pm.sample(10, step=BIWLSMetropolis(), **options, **QUIET)
    assert ours.posterior.sizes["chain"] == theirs.posterior.sizes["chain"]


@pytest.mark.parametrize("planned", [0, 200])
def test_sampling_state_resumes_to_the_same_draws(planned):
    with pm.Model():
        effects = pm.Normal("effects", 0, pm.HalfNormal("tau"), shape=4)
        pm.Bernoulli("y", logit_p=effects[np.arange(120) % 4], observed=Y)
        first, second = BIWLSMetropolis(rng=0), BIWLSMetropolis(rng=1)
    if planned:
        first.setup_chain(np.random.default_rng(0), tune=10, draws=planned)

    def walk(step, point):
        return [point := step.step(point)[0] for _ in range(40)]

    point = walk(first, {"tau_log__": np.zeros(()), "effects": np.zeros(4)})[-1]
    second.sampling_state = first.sampling_state
    np.testing.assert_equal(walk(first, point), walk(second, point))


def test_energy_is_that_of_a_hamiltonian_sampler(fit):
    idata = fit(logistic_model(X, Y), 4000)
    assert not idata.sample_stats["diverging"].any()
    # Half a chi-squared on three coefficients and three momenta
    assert idata.sample_stats["energy"].var() == pytest.approx(3, rel=0.15)
    assert (arviz_stats.bfmi(idata)["energy"] > 0.8).all()


def test_an_abandoned_path_is_a_divergence(fit, caplog):
    with pm.Model() as model:
        b = pm.Normal("b", shape=2)
        pm.Normal("y", b, observed=[0.0, 0.0])
        pm.Potential("cliff", -1e12 * pt.maximum(b[0] - 1, 0) ** 2)
    idata = fit(model, compute_convergence_checks=True)
    assert idata.sample_stats["diverging"].any()
    assert "divergences after tuning" in caplog.text


def test_a_warm_up_without_a_fit_names_the_variable(fit, monkeypatch, caplog):
    plan = Scheme.plan
    monkeypatch.setattr(Scheme, "plan", lambda _, *numbers: plan(Scheme(turns=0.01), *numbers))
    with pm.Model() as model:
        effects = pm.Normal("effects", 0, pm.HalfNormal("tau"), shape=4)
        pm.Bernoulli("y", logit_p=effects[np.arange(120) % 4], observed=Y)
    with caplog.at_level(logging.WARNING):
        fit(model, 200, compute_convergence_checks=True)
    assert "ended without a fit: tau still hardly moves" in caplog.text


def warmed_up(model, seed):
    posterior = BIWLSMetropolis(model=model).posterior
    chains = [
        Chain(posterior, posterior.initial_point, x) for x in np.random.default_rng(seed).spawn(2)
    ]
    for chain in chains:
        chain.disperse()
        list(chain.warm_up())
    return [chain.walk for chain in chains]


def test_an_easy_posterior_is_warmed_up_once_for_each_seed():
    (first, second), (other, _) = (warmed_up(logistic_model(X, Y), seed) for seed in (1, 2))
    assert first.whitened.metric is second.whitened.metric
    assert not np.array_equal(first.whitened.metric.offset, other.whitened.metric.offset)
    assert (
        abs(np.corrcoef(*(x.advance(900).coordinates[:, 0] for x in (first, second)))[0, 1]) < 0.2
    )


def test_each_chain_adapts_to_a_wall_by_itself():
    with pm.Model() as model:
        pm.Normal("y", mean := pm.Normal("mean", initval=1), observed=[-1.0, -0.5])
        pm.Potential("wall", pt.switch(mean > 0, 0, -np.inf))
    first, second = warmed_up(model, 1)
    assert first.scheme.is_walled and first.whitened.metric.offset != second.whitened.metric.offset


def test_a_long_set_up_says_what_it_is_doing(monkeypatch, caplog):
    def slow_check(*arguments):
        deadline = time.monotonic() + 60
        while "is checking its log density" not in caplog.text and time.monotonic() < deadline:
            time.sleep(0.01)

    monkeypatch.setattr("pymc_biwls.heartbeat._FIRST_WAIT", 0.01)
    monkeypatch.setattr("pymc_biwls.heartbeat._GROWTH", 1)
    monkeypatch.setattr("pymc_biwls.posterior.check", slow_check)
    with caplog.at_level("INFO", "pymc"):
        BIWLSMetropolis(model=logistic_model(*logistic_data()))
    assert "is checking its log density" in caplog.text
