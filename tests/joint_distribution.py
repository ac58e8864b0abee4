"""Geweke's joint-distribution test, in its independent form.

Parameters and data are drawn from the prior, so the parameters are an exact draw from the data's
posterior. Valid transitions keep them so, and every statistic of the pair keeps its expectation.
"""

import numpy as np

from pymc_biwls.chain import Chain
from pymc_biwls.mcmc.held import Scheme
from pymc_biwls.posterior import Options, Posterior
from tests.prior_draws import prior_draws

STEPS = 6


def largest_z(model, replications, proposal="auto", seed=0):
    """The largest z-score among changes in the coordinates, their squares and the log density.

    The model's outcomes must be the `pm.Data` named "observed", of an observed variable "y".
    """
    rng = np.random.default_rng(seed)
    names = [rv.name for rv in model.free_RVs]
    prior = prior_draws(model, replications, rng)
    changes = []
    for *parameters, outcomes in zip(*prior, strict=True):
        model.set_data("observed", outcomes)
        posterior = Posterior(model, Options(proposal=proposal))
        point = dict(zip(names, parameters, strict=True))
        chain = Chain(posterior, point, rng)
        chain.walk.scheme = Scheme(fineness=1.5)

        def statistics(x, density=chain.walk.whitened.density):
            return np.concatenate([x, x**2, [density.height(x)]])

        chain.move_to(point)
        before = statistics(chain.walk.coordinates)
        changes.append(statistics(chain.walk.advance(STEPS).coordinates[-1]) - before)
    changes = np.array(changes)
    assert changes.any(axis=1).mean() > 0.5, "the chains hardly moved"
    return np.max(np.abs(changes.mean(axis=0)) / changes.std(axis=0)) * np.sqrt(replications)
