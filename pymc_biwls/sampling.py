"""Whole chains in compiled code: a drop-in for `pm.sample`."""

import os
import threading
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import Any

import numpy as np
import pymc as pm
from pymc.initial_point import make_initial_point_fns_per_chain
from pymc.stats.convergence import log_warnings, run_convergence_checks
from pymc.util import get_random_generator
from rich.progress import MofNCompleteColumn, Progress
from xarray import DataTree

from pymc_biwls.results import ChainRecord, recorded_variables, to_datatree
from pymc_biwls.run import Run, stuck_message
from pymc_biwls.sampler import Proposal, log, one_blas_thread
from pymc_biwls.step import BIWLSMetropolis


def sample(
    draws: int = 1000,
    *,
    tune: int | None = None,
    chains: int | None = None,
    cores: int | None = None,
    random_seed: Any = None,
    progressbar: bool = True,
    quiet: bool = False,
    var_names: Sequence[str] | None = None,
    initvals: Mapping | Sequence[Mapping | None] | None = None,
    discard_tuned_samples: bool = True,
    compute_convergence_checks: bool = True,
    idata_kwargs: dict[str, Any] | None = None,
    proposal: Proposal = "auto",
    target_accept: float | None = None,
    model: pm.Model | None = None,
    **kwargs: Any,
) -> DataTree:
    """Sample a regression model as `pm.sample(step=BIWLSMetropolis())` does, without its overhead.

    Chains run in threads, and Deterministics are evaluated afterwards. Ctrl-C returns the draws so
    far. A model with variables that the step cannot take goes through `pm.sample`, and so does a
    call with an argument that only `pm.sample` has; the log says so.

    Parameters
    ----------
    draws, chains, cores, random_seed, progressbar, quiet, var_names, initvals
        As for `pm.sample`.
    discard_tuned_samples, compute_convergence_checks, idata_kwargs, model
        As for `pm.sample`.
    tune : int, optional
        The least length of the warm-up, which otherwise lasts as long as the posterior needs.
    proposal, target_accept
        As for `BIWLSMetropolis`.

    Returns
    -------
    DataTree
        With the groups, coordinates and dimensions that `pm.sample` gives.
    """
    model = pm.modelcontext(model)
    for name, value, least in [
        ("draws", draws, 1),
        ("tune", tune, 0),
        ("chains", chains, 1),
        ("cores", cores, 1),
    ]:
        if value is not None and value < least:
            raise ValueError(f"{name} must be at least {least}, not {value}.")
    step = BIWLSMetropolis(proposal=proposal, target_accept=target_accept, model=model)
    sampler = step.sampler
    if sampler.coordinates.given or kwargs:
        needs = ", ".join([*sampler.coordinates.given, *(f"{name}=" for name in kwargs)])
        log.warning(f"Sampling through pm.sample, which is slower, for the sake of {needs}.")
        return pm.sample(
            draws,
            step=step,
            tune=tune,
            chains=chains,
            cores=cores,
            random_seed=random_seed,
            progressbar=progressbar,
            quiet=quiet,
            var_names=var_names,
            initvals=initvals,
            discard_tuned_samples=discard_tuned_samples,
            compute_convergence_checks=compute_convergence_checks,
            idata_kwargs=idata_kwargs,
            model=model,
            **kwargs,
        )

    cores, tune = cores or min(4, os.cpu_count() or 1), tune or 0
    chains = chains or max(2, cores)
    variables = recorded_variables(model, var_names)
    # The same use of the seed as in pm.sample, so that the two interfaces give the same draws
    rngs = get_random_generator(random_seed).spawn(chains)
    seeds = [rng.integers(2**30) for rng in rngs]
    points = [sampler.initial_point] * chains
    if initvals is not None:
        makers = make_initial_point_fns_per_chain(
            model=model, overrides=initvals, jitter_rvs=set(), chains=chains
        )
        points = [make(seed) for make, seed in zip(makers, seeds, strict=True)]

    kept_from = tune if discard_tuned_samples else 0
    records = [ChainRecord(sampler.structure.size, kept_from, tune + draws) for _ in range(chains)]
    stop = threading.Event()
    progress = Progress(
        *Progress.get_default_columns(), MofNCompleteColumn(), disable=quiet or not progressbar
    )

    def run_chain(number: int) -> None:
        task = progress.add_task(f"Chain {number}", total=tune + draws)
        run = Run(sampler, points[number], rngs[number], helpers if cores >= 2 * chains else None)
        run.start(points[number])
        for batch in run.planned(tune, draws):
            records[number].add(batch)
            progress.advance(task, batch.draws)
            if stop.is_set():
                return

    began = time.perf_counter()
    with (
        one_blas_thread(),
        progress,
        ThreadPoolExecutor(cores) as helpers,
        ThreadPoolExecutor(cores) as pool,
    ):
        futures = {pool.submit(run_chain, number) for number in range(chains)}
        try:
            while futures:  # the timeout lets Ctrl-C through on every platform
                done, futures = wait(futures, timeout=0.1, return_when=FIRST_EXCEPTION)
                for future in done:
                    future.result()
        except KeyboardInterrupt:
            log.warning("Sampling was interrupted: returning the draws so far.")
        finally:
            stop.set()
            pool.shutdown(cancel_futures=True)
    seconds = time.perf_counter() - began + sampler.search_seconds

    idata = to_datatree(sampler, records, variables, tune, seconds, idata_kwargs or {})
    for accepted in np.asarray(idata["sample_stats/accepted"]):
        if message := stuck_message(accepted.sum(), len(accepted), proposal):
            log.warning(message)
    if compute_convergence_checks:
        warnings = run_convergence_checks(idata, model)
        if not quiet:
            log_warnings(warnings)
    return idata
