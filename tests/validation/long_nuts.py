"""Default settings on the benchmark's non-linear cases, against long and careful runs of NUTS."""

import argparse
import sys

import numpy as np
import nutpie

from pymc_biwls import sample
from pymc_biwls.benchmark.curves import CURVE_MODELS
from pymc_biwls.benchmark.measures import diagnostics, disagreement, flattened
from tests.validation.sweep import DISAGREES_FROM

ATTEMPTS = [(2500, 0.9), (10_000, 0.99)]
"""Draws and target acceptance. The second is for where NUTS's own diagnostics fail the first."""


def draws_of(idata, model):
    return flattened({x.name: np.asarray(idata["posterior"][x.name]) for x in model.free_RVs})


def reference(model):
    compiled = nutpie.compile_pymc_model(model)
    for seed, (draws, accept) in enumerate(ATTEMPTS):
        options = {"draws": draws, "target_accept": accept, "seed": seed, "progress_bar": False}
        found = diagnostics(nuts := draws_of(nutpie.sample(compiled, chains=2, **options), model))
        ess = min(found["bulk_ess"], found["tail_ess"])
        is_large = nuts.shape[-1] > 1000  # and the second attempt would take an hour
        if is_large or (found["r_hat"] < 1.02 and ess > 400):
            break
    return nuts, f"{draws} draws, ESS {ess:.0f}, R-hat {found['r_hat']:.3f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", default=CURVE_MODELS, choices=CURVE_MODELS)
    failed = []
    for name in parser.parse_args().cases:
        model = CURVE_MODELS[name].build()
        options = {"chains": 2, "random_seed": 1, "compute_convergence_checks": False}
        ours = draws_of(sample(model=model, quiet=True, **options), model)
        nuts, summary = reference(model)
        found = disagreement(ours, nuts)
        print(f"{name}: {found:.1f} Monte Carlo errors from NUTS's {summary}", flush=True)
        failed += [name] * (found > DISAGREES_FROM)
    if failed:
        sys.exit(f"These disagree: {', '.join(failed)}")


if __name__ == "__main__":
    main()
