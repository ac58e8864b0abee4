"""The sampler as a step method for `pm.sample`."""

import io
import pickle
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from pytensor.graph.basic import Variable
from rich.progress import TextColumn
from rich.table import Column

from pymc_biwls import compat
from pymc_biwls.bambi_models import pymc_model
from pymc_biwls.chain import Chain, stuck_message
from pymc_biwls.heartbeat import log
from pymc_biwls.mcmc.batch import STATISTICS, Batch
from pymc_biwls.posterior import Options, PointType, Posterior, Proposal, one_blas_thread

Draw = tuple[dict[str, np.ndarray], dict[str, Any]]

IDLE_WORK = 3e5  # half of what pm.sample takes to pass a draw from a worker and record it
_LEAST_BETWEEN_WARM_UPS = 25  # tuning draws, in which the other steps move


@compat.dataclass_state
class BIWLSMetropolisState(compat.StepMethodState):
    tune: bool
    snapshot: bytes


@dataclass
class Progress:
    """How far one chain of `pm.sample` has come. Direct calls of the step plan no draws."""

    tune: int = 0
    draws: int = 0
    calls: int = 0
    accepted: float = 0.0
    next_warm_up: int = _LEAST_BETWEEN_WARM_UPS
    left_at: list[bytes] = field(default_factory=list)
    ahead: deque[Draw] = field(default_factory=deque)
    """Draws that are made and not yet handed over."""
    trouble: str | None = None


class BIWLSMetropolis(compat.BlockedStep):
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
    model : pymc.Model or bambi.Model, optional
        The model in context by default.
    rng : seed or Generator, optional
        For direct calls of `step`; `pm.sample` seeds each chain itself.
    initial_point : dict, optional
        Where to look for the posterior if its density is zero around the model's initial point.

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
        "warning": (compat.SamplerWarning, None),
    }
    _state_class = BIWLSMetropolisState

    def __new__(cls, vars: Any = None, **kwargs: Any) -> BIWLSMetropolis:
        if kwargs.get("blocked") is False:
            raise ValueError("BIWLSMetropolis samples its variables as one block: drop blocked=.")
        kwargs["model"] = pymc_model(kwargs.get("model"))
        return super().__new__(cls, *(() if vars is None else (vars,)), **kwargs)

    def __init__(
        self,
        vars: Variable | Sequence[Variable] | None = None,
        *,
        proposal: Proposal = "auto",
        target_accept: float | None = None,
        start_at_mode: bool = True,
        model: Any = None,
        rng: Any = None,
        blocked: bool = True,
        initial_point: PointType | None = None,
        compile_kwargs: dict | None = None,
    ) -> None:
        if compile_kwargs:
            raise ValueError("BIWLSMetropolis always compiles with Numba: drop compile_kwargs=.")
        self._model = pymc_model(model)
        names = None
        if vars is not None:
            values = compat.get_value_vars_from_user_vars(vars, self._model)
            names = [self._model.values_to_rvs[value].name for value in values]
        self._options = Options(names, proposal, target_accept, initial_point)
        self._start_at_mode = start_at_mode
        self._posterior: Posterior | None = None
        self._chain: Chain | None = None
        self._progress, self.tune, self.rng = Progress(), False, compat.get_random_generator(rng)
        log.info(self.posterior.summary)
        # The step warms up for as long as it needs whatever `tune` is, so alone it asks for none.
        self.default_tune_steps = None if self.posterior.coordinates.given else 0

    @property
    def posterior(self) -> Posterior:
        """The model as read, read again if `pm.set_data` has changed it."""
        if self._posterior is None or self._posterior.data.is_replaced():
            self._posterior = self._chain = None  # frees the old design first
            self._posterior, self._is_primed = Posterior(self._model, self._options), False
        return self._posterior

    def _checked_posterior(self) -> Posterior:
        """The same, after a look at every array, which is too slow for each draw of a chain."""
        if self.posterior.data.is_edited():
            self._posterior = None
        return self.posterior

    @property
    def vars(self) -> list[Variable]:
        # pm.sample asks for these before it starts workers. So new data are read and checked once,
        # and after one draw here no worker has to compile what a chain needs.
        posterior = self._checked_posterior()
        if not self._is_primed:
            Chain(posterior, posterior.initial_point, np.random.default_rng(0)).draw(1)
            self._is_primed = True
            compat.preload_in_workers()
        return [posterior.graph.value_variables[name] for name in posterior.coordinates.blocks]

    @property
    def snapshot(self) -> bytes:
        """All that the chain's next draws depend on, for PyMC's `sampling_state`."""
        model, file = {id(x): k for k, x in enumerate(self._shared_parts())}, io.BytesIO()

        class WithoutTheModel(pickle.Pickler):
            def persistent_id(self, part: Any) -> int | None:
                return model.get(id(part))

        WithoutTheModel(file).dump((self._progress, self._chain))
        return file.getvalue()

    @snapshot.setter
    def snapshot(self, snapshot: bytes) -> None:
        class WithTheModel(pickle.Unpickler):
            persistent_load = self._shared_parts().__getitem__  # type: ignore

        self._progress, self._chain = WithTheModel(io.BytesIO(snapshot)).load()

    def _shared_parts(self) -> tuple:
        layout = self.posterior.layout
        return (
            self.posterior,
            layout,
            self.posterior.split,
            *layout,
            *(x.design for x in layout.parts),
        )

    def setup_chain(self, rng: np.random.Generator, tune: int, draws: int) -> None:
        super().setup_chain(rng, tune, draws)
        self.tune, self._progress, self._chain = tune > 0, Progress(tune, draws), None

    def step(self, point: PointType) -> tuple[dict[str, np.ndarray], list[dict[str, Any]]]:
        """Make one draw from `point`, which is left unchanged."""
        progress = self._progress
        left = progress.tune + progress.draws - progress.calls
        posterior = self.posterior if left > 0 and progress.calls else self._checked_posterior()
        if self._chain is None:
            self._chain = self._begin(point)
        elif self._fingerprint(point) != progress.left_at:
            self._resume(self._chain, point)
        if not progress.ahead:
            # While nothing else moves, draws are made ahead, many to a call of compiled code.
            layout, is_textbook = posterior.layout, posterior.options.proposal == "gamerman"
            uses_blas = is_textbook or layout.structure.fields or layout.is_wide
            with one_blas_thread() if uses_blas else nullcontext():
                self._queue(self._chain, self._chain.draw(1 if self._chain.given else left))
        values, stats = progress.ahead.popleft()
        point = {**point, **values}
        progress.left_at = self._fingerprint(point)

        progress.calls += 1
        message = None
        if progress.calls > progress.tune:
            progress.accepted += stats["accepted"]
            message, progress.trouble = progress.trouble, None
        if left == 1:
            proposal = posterior.options.proposal
            message = stuck_message(progress.accepted, progress.draws, proposal) or message
        if message:
            stats["warning"] = compat.SamplerWarning(
                compat.WarningType.BAD_ACCEPTANCE, message, "warn"
            )
        return point, [stats]

    @property
    def _idle_work(self) -> float:
        return IDLE_WORK if self._progress.draws else 0

    @staticmethod
    def _fingerprint(point: PointType) -> list[bytes]:
        return [np.asarray(value).tobytes() for value in point.values()]

    def _begin(self, point: PointType) -> Chain:
        progress = self._progress
        progress.ahead.clear()
        is_at_mode = (
            progress.tune + progress.draws > 0 and not progress.calls and self._start_at_mode
        )
        with one_blas_thread():
            chain = Chain(self.posterior, point, self.rng)
            chain.disperse()
            is_seen = is_at_mode and not chain.given
            for batch in chain.warm_up(progress.tune * is_seen, self._idle_work):
                self._queue(chain, batch)
            if not is_at_mode:
                if not np.isfinite(chain.move_to(point)):
                    raise ValueError(
                        "The log density is not finite at the point given to the step."
                    )
                chain.approach()
        progress.trouble = chain.trouble
        return chain

    def _resume(self, chain: Chain, point: PointType) -> None:
        """Another step, or the caller, has moved: anything drawn ahead is void."""
        progress = self._progress
        progress.ahead.clear()
        chain.move_to(point)
        if not chain.given:
            chain.approach()
        elif self.tune and progress.calls >= progress.next_warm_up:
            # The conditional posterior changes while the other steps find their way.
            latest = min(3 * progress.calls, progress.tune - _LEAST_BETWEEN_WARM_UPS)
            progress.next_warm_up = max(progress.calls + _LEAST_BETWEEN_WARM_UPS, latest)
            with one_blas_thread():
                chain.approach()
                deque(chain.warm_up(0, self._idle_work), maxlen=0)
            progress.trouble = chain.trouble

    def _queue(self, chain: Chain, batch: Batch) -> None:
        points = self.posterior.coordinates.to_points(batch.coordinates, chain.given)
        rows = zip(*(batch.statistic(name).tolist() for name in STATISTICS), strict=True)
        stats = (dict(zip(STATISTICS, row, strict=True), warning=None) for row in rows)
        self._progress.ahead.extend(zip(points, stats, strict=True))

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
