"""Geweke's joint-distribution test, in its independent form.

Parameters and data are drawn from the prior, so the parameters are an exact draw from the data's
posterior. Valid transitions keep them so, and every statistic of the pair keeps its expectation.
"""

import numpy as np
import pymc as pm

from pymc_biwls.engine.chain import Scheme
from pymc_biwls.engine.target import Target
from pymc_biwls.run import Run
from pymc_biwls.sampler import Options, Sampler

STEPS = 6


def largest_z(model, replications, proposal="auto", seed=0):
    """The largest z-score among changes in the coordinates, their squares and the log density.

    The model's outcomes must be the `pm.Data` named "observed", of an observed variable "y".
    """
    rng = np.random.default_rng(seed)
    names = [rv.name for rv in model.free_RVs]
    prior = pm.draw(
        [*model.free_RVs, model["y"]], replications, random_seed=rng, mode="FAST_COMPILE"
    )
    changes = []
    for *parameters, outcomes in zip(*prior, strict=True):
        model.set_data("observed", outcomes)
        sampler = Sampler(model, Options(proposal=proposal))
        point = dict(zip(names, parameters, strict=True))
        run = Run(sampler, point, rng)
        run.chain.scheme = Scheme(fineness=1.5)
        target = Target(sampler.structure, {})

        def statistics(x, target=target):
            target.at(x)
            return np.concatenate([x, x**2, target.point.log_f[:1]])

        run.move_to(point)
        before = statistics(run.chain.coordinates.copy())
        changes.append(statistics(run.chain.advance(STEPS).coordinates[-1]) - before)
    changes = np.array(changes)
    assert changes.any(axis=1).mean() > 0.5, "the chains hardly moved"
    return np.max(np.abs(changes.mean(axis=0)) / changes.std(axis=0)) * np.sqrt(replications)
