import math

import numpy as np
import pytest
import torch as th
from hypothesis import given, settings
from hypothesis import strategies as st

from sb3_nesm.eval import equations as eq


def test_soft_value_and_posterior_by_hand():
    q, log_prior = th.tensor([0.0, math.log(3) / 2]), th.tensor([0.5, 0.5]).log()
    assert eq.soft_value(q, log_prior, 2.0).item() == pytest.approx(math.log(2) / 2)
    assert eq.log_posterior(q, log_prior, 2.0).exp().tolist() == pytest.approx([0.25, 0.75])


def test_a_zero_in_the_prior_removes_an_action():
    assert eq.soft_value(th.tensor([1.0, 99.0]), th.tensor([1.0, 0.0]).log(), 1000.0).item() == pytest.approx(1.0)


def test_the_value_after_an_ending_by_hand():
    starts, v_next, ending = np.array([0.0, math.log(3)]), np.array([4.0, 4.0, np.nan]), np.array([0, 0.25, 1])
    for tilt, restart in (0, math.log(3) / 2), (1, math.log(2)):
        assert eq.next_value(v_next, ending, starts, tilt) == pytest.approx([4, 3 + restart / 4, restart])


def test_the_target_by_hand():
    output, delta, carry = np.array([[1.0], [3.0]]), np.array([[1.0], [2.0]]), np.array([[0.5], [1.0]])
    assert eq.target(output, delta, carry).ravel().tolist() == [3, 5]


def test_the_rate_correction_lands_on_the_papers_estimate():
    beta, theta, (r, v_next, q), one = 2.0, 0.3, np.random.default_rng(0).normal(size=(3, 50)), np.ones(50)
    paper = np.log((np.exp(beta * r) * np.exp(beta * v_next) / np.exp(beta * q)).mean()) / beta
    assert theta + eq.rate_correction(eq.residual(r, one, theta, v_next, q), one, beta).item() == pytest.approx(
        paper.item(), abs=1e-5
    )


def test_the_rate_correction_is_per_unit_of_time():
    assert eq.rate_correction(np.array([1.0, 5.0]), np.array([1.0, 2.0]), 0) == 2
    assert eq.rate_correction(np.array([1.0, 5.0]), np.zeros(2), 0) == 0


def test_traces_by_hand():
    carry = eq.trace_coefficient(np.log([0.25, 0.9, 0.5]), np.log([0.5, 0.3, math.inf]))
    assert carry.tolist() == pytest.approx([0.5, 1, 0], abs=1e-9)
    total = eq.traced_residual(np.array([[1.0], [2.0], [4.0], [8.0]]), np.append(carry, 1)[:, None])
    assert total.ravel().tolist() == pytest.approx([4, 6, 4, 8])


@pytest.mark.parametrize("length", [1, 2, 3, 7, 16, 21])
def test_the_traced_residual_obeys_its_recursion(length):
    delta, carry = np.random.default_rng(length).random((2, length, 5))
    total = eq.traced_residual(delta, carry)
    assert total == pytest.approx(delta + carry * np.vstack([total[1:], np.zeros(5)]))


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.lists(st.floats(-3, 3), min_size=1, max_size=20), st.floats(0.01, 300), st.sampled_from([-1, 1]))
def test_the_risk_loss_is_least_at_the_risk_mean_and_never_overflows(targets, size, sign):
    target, tilt = th.tensor(targets, dtype=th.float64), th.tensor(sign * size, dtype=th.float64)

    def slope(at):
        q = th.tensor(float(at), dtype=th.float64, requires_grad=True)
        return th.autograd.grad(eq.risk_loss(q.expand(len(target)), target, tilt).mean(), q)[0].item()

    best = eq.risk_mean(target.numpy(), tilt.item())
    assert slope(best) == pytest.approx(0, abs=1e-6)
    assert -math.inf < slope(best - 50) < 0 < slope(best + 50) < math.inf


def test_the_risk_loss_tends_to_the_squared_loss():
    q, target = th.tensor([0.0, 1.0]), th.tensor([2.0, 0.0])
    assert eq.risk_loss(q, target, th.tensor(1e-5)).tolist() == pytest.approx(
        eq.squared_loss(q, target).tolist(), rel=1e-3
    )


def test_the_loss_on_u_by_hand():
    loss = eq.u_loss(th.tensor([math.log(2)]) / 2, th.tensor([math.log(5)]) / 2, th.tensor(2.0))
    assert loss.item() == pytest.approx(4.5)


def test_the_densities_integrate_to_one():
    x = th.linspace(-15, 15, 30001, dtype=th.float64)[:, None]
    log_std = th.full_like(x, 0.5)
    for log_density in eq.squash_log_density(x), eq.gaussian_log_density(x / log_std.exp(), log_std):
        assert th.trapezoid(log_density.exp(), x[:, 0]).item() == pytest.approx(1)
