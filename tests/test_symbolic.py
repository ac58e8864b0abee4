"""The compiled chain makes the moves of the plain PyTensor graph, from the same noise."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

from pymc_biwls import BIWLSMetropolis, symbolic
from pymc_biwls.chain import Chain
from pymc_biwls.evaluation import Evaluator
from pymc_biwls.mcmc.transition import Plan, run_transitions
from tests.fields import FIELDS, ROWS
from tests.test_curves import wide_term
from tests.test_priors import EFFECTS, X, Y
from tests.test_wide import factored_through_the_rows

TERMS = {"plain": lambda: X @ pm.Cauchy("b", 0, 2.5, shape=3)}
TERMS |= {name: EFFECTS[name][1] for name in ("nested", "correlated", "student t", "horseshoe")}
TERMS |= {
    name: lambda name=name: FIELDS[name]()[np.arange(len(Y)) % ROWS]
    for name in ("islands", "process and walk")
}
TERMS["curved"] = lambda: pm.Normal("top", 2) * pt.tanh(EFFECTS["nested"][1]() + X[:, 1])
TERMS["noisy"] = TERMS["nested"]
TERMS["wide"] = TERMS["saturated"] = lambda: wide_term(len(Y), 400)


@pytest.mark.parametrize("name", TERMS)
def test_same_moves_from_the_same_noise(name):
    with pm.Model():
        eta = pm.Normal("a") + TERMS[name]()
        if name in ("noisy", "saturated"):
            pm.Normal("y", eta, pm.HalfNormal("noise"), observed=Y)
        else:
            pm.Bernoulli("y", logit_p=eta, observed=Y)
        posterior = BIWLSMetropolis().posterior
    rng, size, substeps = np.random.default_rng(0), posterior.layout.structure.size, 2
    chain = Chain(posterior, posterior.initial_point, rng)
    chain.disperse()
    walk, metric = chain.walk, chain.walk.whitened.metric
    if name == "saturated":
        list(chain.warm_up())
        held = factored_through_the_rows(posterior).conditionals
        walk.use(metric := walk.whitened.metric._replace(conditionals=held), walk.scheme)
    u, noise, angle, log_uniform = inputs = [*pt.dvectors(2), *pt.dscalars(2)]
    moved, log_ratio = symbolic.transition(
        posterior, metric, u, noise, angle, substeps, log_uniform
    )
    graph = Evaluator(inputs, [moved, log_ratio, symbolic.transport(posterior, metric, moved)[0]])

    here, accepted = walk.state.u.copy(), []
    for turn in np.linspace(0.2, 2.6, 16):
        numbers = rng.standard_normal(size), turn, np.log(rng.random())
        here, ratio, coordinates = graph(here, *numbers)
        plan = Plan(*(np.array([x]) for x in (*numbers[:2], substeps, numbers[2], 0)))
        batch = run_transitions(walk.whitened, walk.state, plan)
        np.testing.assert_allclose(batch.coordinates[0], coordinates, rtol=1e-7, atol=1e-9)
        if np.isfinite(ratio):
            assert batch.statistic("accept")[0] == pytest.approx(np.exp(min(ratio, 0)), abs=1e-8)
        accepted.append(batch.statistic("accepted")[0])
    assert 0 < np.mean(accepted) < 1
