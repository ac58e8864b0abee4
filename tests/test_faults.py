"""The accuracy tests can fail: each deliberate fault here is caught by one of them."""

import numpy as np
import pytest

from pymc_biwls import BIWLSMetropolis, UnsupportedModelError, posterior
from pymc_biwls.chain import Chain
from pymc_biwls.mcmc import kernel, textbook, transition
from pymc_biwls.mcmc.held import Scheme
from tests import test_geometry, test_known_answers, test_step
from tests.checks import WrongExpectation, drop_other_terms, through_sample


@pytest.fixture
def edit_kernel(monkeypatch):
    """Replace a formula, and have it compiled under a cache key of its own."""

    def edit(name, formula):
        monkeypatch.setattr(kernel, name, formula)
        digest = transition.source_digest
        monkeypatch.setattr(
            transition, "source_digest", lambda *files: name + digest(*files, __file__)
        )
        textbook._formulas.cache_clear()

    yield edit
    textbook._formulas.cache_clear()


@pytest.mark.parametrize(
    "check",
    [
        test_geometry.test_paths_that_are_often_retried,
        pytest.param(
            lambda: test_known_answers.test_skewed_posterior_closely("gamerman"),
            marks=pytest.mark.long,
        ),
    ],
    ids=["auto", "gamerman"],
)
def test_reverse_density_dropped(edit_kernel, check):
    edit_kernel(
        "log_hastings_ratio",
        lambda here, there, forward, reverse: there - here - forward + 0 * reverse,
    )
    with pytest.raises(WrongExpectation):
        check()


def test_way_back_not_checked(edit_kernel):
    edit_kernel("is_irreversible", lambda back: abs(back) < 0)
    with pytest.raises(WrongExpectation):
        test_geometry.test_paths_that_are_often_retried()


def test_density_of_a_leap_dropped(edit_kernel):
    edit_kernel("leap_density", lambda square, dimensions: 1 + 0 * square * dimensions)
    with pytest.raises(WrongExpectation):
        test_geometry.test_leaps_alone_carry_a_chain_whose_paths_go_nowhere()


@pytest.mark.long
def test_log_determinant_dropped(edit_kernel):
    def without_determinant(proposal, beta):
        return kernel.log_noise_density(proposal.factor.T @ (beta - proposal.mean)).sum()

    edit_kernel("log_proposal_density", without_determinant)
    with pytest.raises(WrongExpectation):
        test_known_answers.test_skewed_posterior_closely("gamerman")


def test_stale_state_after_another_step_moved(monkeypatch):
    monkeypatch.setattr(BIWLSMetropolis, "_fingerprint", staticmethod(lambda point: []))
    with pytest.raises(WrongExpectation):
        test_step.test_beside_another_step("Metropolis", cores=1)


def test_prior_term_dropped(monkeypatch):
    drop_other_terms(monkeypatch)
    with pytest.raises(UnsupportedModelError, match="does not have the model's log density"):
        test_known_answers.test_one_coefficient("potential", through_sample)
    monkeypatch.setattr(posterior, "check", lambda *arguments: None)
    with pytest.raises(WrongExpectation):
        test_known_answers.test_one_coefficient("potential", through_sample)


def test_adaptation_left_running(monkeypatch):
    def draw_and_adapt(self, draws):
        batch = self.walk.advance(1)
        fineness = self.walk.scheme.fineness * np.exp(0.1 * (0.8 - batch.statistic("accept")[0]))
        self.walk.scheme = Scheme(max(fineness, 1.0))
        return batch

    monkeypatch.setattr(Chain, "draw", draw_and_adapt)
    with pytest.raises(AssertionError, match="still adapts"):
        test_step.test_adaptation_ends_with_tuning()
