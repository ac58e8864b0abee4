"""The sampler as a step method for `pm.sample`."""

import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from pymc import Model, modelcontext
from pymc.stats.convergence import SamplerWarning, WarningType
from pymc.step_methods.compound import BlockedStep, StepMethodState
from pymc.step_methods.state import dataclass_state
from pymc.util import get_random_generator, get_value_vars_from_user_vars
from pytensor.graph.basic import Variable
from rich.progress import TextColumn
from rich.table import Column

from pymc_biwls.engine.batch import STATISTICS, Batch
from pymc_biwls.explanation import summary_line
from pymc_biwls.run import Run, stuck_message
from pymc_biwls.sampler import Options, PointType, Proposal, Sampler, log, one_blas_thread

Draw = tuple[dict[str, np.ndarray], dict[str, Any]]


@dataclass_state
class BIWLSMetropolisState(StepMethodState):
    tune: bool
    snapshot: bytes | None


class BIWLSMetropolis(BlockedStep):
    """Metropolis-Hastings for regression models, with Gamerman's IWLS proposal.

    The step reads the design, outcomes and priors from the model's graph, and samples the
    coefficients, group effects, scales and dispersions as one block.

    Parameters
    ----------
    vars : list of variables, optional
        By default all that the step can take; `pm.sample` assigns the rest.
    proposal : {"auto", "gamerman"}
        "auto" holds the weights after a warm-up and cuts the step into as many sub-steps as the
        posterior needs. "gamerman" is the textbook algorithm, which can stick.
    target_accept : float, optional
        The acceptance rate at which the warm-up aims; by default between 0.85 and 0.975.
    start_at_mode : bool
        Whether each chain starts from its own point near the mode, or from PyMC's initial point.
    model : Model, optional
        The model in context by default.
    rng : seed or Generator, optional
        For direct calls of `step`; `pm.sample` seeds each chain itself.

    Raises
    ------
    UnsupportedModelError
        If the model is not a regression, or its posterior is improper.
    InvalidDataError
        If a row of data is not finite, or is impossible under the likelihood.

    Examples
    --------
    >>> with model:
    ...     idata = pm.sample(step=BIWLSMetropolis())
    """

    name = "biwls_metropolis"
    stats_dtypes_shapes: dict[str, tuple] = {
        **{name: (dtype, []) for name, dtype in STATISTICS.items()},
        "warning": (SamplerWarning, None),
    }
    _state_class = BIWLSMetropolisState

    def __new__(cls, vars: Any = None, **kwargs: Any) -> "BIWLSMetropolis":
        if kwargs.get("blocked") is False:
            raise ValueError("BIWLSMetropolis samples its variables as one block: drop blocked=.")
        return super().__new__(cls, *(() if vars is None else (vars,)), **kwargs)

    def __init__(
        self,
        vars: Variable | Sequence[Variable] | None = None,
        *,
        proposal: Proposal = "auto",
        target_accept: float | None = None,
        start_at_mode: bool = True,
        model: Model | None = None,
        rng: Any = None,
        blocked: bool = True,
        initial_point: PointType | None = None,
        compile_kwargs: dict | None = None,
    ) -> None:
        self._model = modelcontext(model)
        names = None
        if vars is not None:
            values = get_value_vars_from_user_vars(vars, self._model)
            names = [self._model.values_to_rvs[value].name for value in values]
        self._options = Options(names, proposal, target_accept)
        self._start_at_mode = start_at_mode
        self._sampler: Sampler | None = None
        self._run: Run | None = None
        self._left_at: list[bytes] = []
        log.info(summary_line(self.sampler.recognition))
        # The step warms up for as long as it needs whatever `tune` is, so alone it asks for none.
        self.default_tune_steps = None if self.sampler.coordinates.given else 0
        self.setup_chain(get_random_generator(rng), tune=0, draws=0)
        self._is_new_chain = False

    @property
    def sampler(self) -> Sampler:
        """The model as read, read again if its data have changed."""
        if self._sampler is None or self._sampler.is_stale():
            self._sampler = self._run = None  # frees the old design first
            sampler = self._sampler = Sampler(self._model, self._options)
            # One draw now, or each forked worker would compile what a chain first needs.
            Run(sampler, sampler.initial_point, np.random.default_rng(0)).chain.advance(1)
        return self._sampler

    @property
    def vars(self) -> list[Variable]:
        # pm.sample asks for these before it starts workers, so new data are read and checked once.
        return self.sampler.value_variables

    @property
    def snapshot(self) -> bytes | None:
        """The chain's metric, sub-steps and random streams, for PyMC's `sampling_state`."""
        return self._run.snapshot() if self._run else None

    @snapshot.setter
    def snapshot(self, snapshot: bytes | None) -> None:
        self._run, self._left_at = None, []
        if snapshot is not None:
            self._run = Run(self.sampler, self.sampler.initial_point, np.random.default_rng(0))
            self._run.restore(snapshot)

    def __getstate__(self) -> dict[str, Any]:
        # Routines hold addresses of this process: a worker reads the model again.
        return self.__dict__ | {"_sampler": None, "_run": None, "_ahead": iter(())}

    def setup_chain(self, rng: np.random.Generator, tune: int, draws: int) -> None:
        super().setup_chain(rng, tune, draws)
        self.tune, self._tune_steps, self._draws = tune > 0, tune, draws
        self._is_new_chain, self._run = True, None
        self._calls, self._accepted, self._next_warm_up = 0, 0.0, 25

    def step(self, point: PointType) -> tuple[dict[str, np.ndarray], list[dict[str, Any]]]:
        """Make one draw from `point`, which is left unchanged."""
        sampler = self.sampler
        if self._run is None:
            self._begin(point)
        elif self._fingerprint(point) != self._left_at:
            self._resume(point)
        values, stats = next(self._ahead)
        point = {**point, **values}
        self._left_at = self._fingerprint(point)

        self._calls += 1
        if self._calls > self._tune_steps:
            self._accepted += stats["accepted"]
        is_last = self._calls == self._tune_steps + self._draws
        proposal = sampler.options.proposal
        if is_last and (message := stuck_message(self._accepted, self._draws, proposal)):
            stats["warning"] = SamplerWarning(WarningType.BAD_ACCEPTANCE, message, "warn")
        return point, [stats]

    @staticmethod
    def _fingerprint(point: PointType) -> list[bytes]:
        return [np.asarray(value).tobytes() for value in point.values()]

    def _begin(self, point: PointType) -> None:
        run = self._run = Run(self.sampler, point, self.rng)
        jumps = self._is_new_chain and self._start_at_mode
        self._is_new_chain = False
        with one_blas_thread():
            run.start(point)
            if jumps and not run.given:
                # Nothing else moves, so draws can be made ahead, many to a call of compiled code.
                planned = _with_one_blas_thread(run.planned(self._tune_steps, self._draws))
                self._ahead = self._unbatched(itertools.chain(planned, run.one_by_one()))
                return
            deque(run.warm_up(), maxlen=0)
        if not jumps and not np.isfinite(run.move_to(point)):
            raise ValueError("The log density is not finite at the point given to the step.")
        self._ahead = self._unbatched(run.one_by_one())

    def _resume(self, point: PointType) -> None:
        """Another step has moved: anything drawn ahead is void."""
        assert self._run is not None
        self._run.move_to(point)
        if self.tune and self._calls >= self._next_warm_up:
            # The conditional posterior changes while the other steps find their way.
            self._next_warm_up = max(self._calls + 25, min(3 * self._calls, self._tune_steps - 25))
            with one_blas_thread():
                deque(self._run.warm_up(), maxlen=0)
        self._ahead = self._unbatched(self._run.one_by_one())

    def _unbatched(self, batches: Iterator[Batch]) -> Iterator[Draw]:
        assert self._run is not None
        run, coordinates = self._run, self.sampler.coordinates
        for batch in batches:
            values = coordinates.to_values(batch.coordinates, run.given)
            statistics = zip(*(batch.statistic(name).tolist() for name in STATISTICS), strict=True)
            for row, stats in enumerate(statistics):
                yield (
                    {name: draws[row, ...] for name, draws in values.items()},
                    dict(zip(STATISTICS, stats, strict=True), warning=None),
                )

    @staticmethod
    def _progressbar_config(n_chains: int = 1) -> tuple[list, dict]:
        columns = [
            TextColumn("{task.fields[biwls_accept]:0.2f}", table_column=Column("Accept", ratio=1)),
            TextColumn("{task.fields[substeps]}", table_column=Column("Sub-steps", ratio=1)),
        ]
        return columns, {"biwls_accept": [0.0] * n_chains, "substeps": [0] * n_chains}

    @staticmethod
    def _make_progressbar_update_functions() -> tuple[Callable]:
        return (lambda stats: {"biwls_accept": stats["accept"], "substeps": stats["substeps"]},)


def _with_one_blas_thread(batches: Iterator[Batch]) -> Iterator[Batch]:
    while True:
        with one_blas_thread():
            batch = next(batches, None)
        if batch is None:
            return
        yield batch
