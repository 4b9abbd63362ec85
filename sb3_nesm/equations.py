"""
The equations of EVAL, as pure functions of tensors.

Everything is in log space: ``q`` is (1/β) log u and ``v`` is (1/β) log χ. ``tilt`` is the product κβ of the risk and β.
"""

import math
from typing import Any

import torch as th
from torch.nn import functional as F

# Past this log of a batch's mean exp(κβδ), the step is shortened instead of overflowing.
MAX_LOG_RATIO = 4.0
# The loss on u cannot represent more than this in single precision, once squared.
MAX_LOG_U = 20.0
# What F.mse_loss calls, after checks that take longer than the loss. Its reduction 1 is the mean.
_mse: Any = th._C._nn.mse_loss


def soft_value(q: th.Tensor, log_prior: th.Tensor | float, beta: float) -> th.Tensor:
    """V(s) = (1/β) log χ(s), where χ(s) = Σ π0(a|s) u(s,a). Actions are the last axis."""
    return (beta * q + log_prior).logsumexp(-1) / beta


def log_posterior(q: th.Tensor, log_prior: th.Tensor | float, beta: float) -> th.Tensor:
    """log π(a|s), where π ∝ π0 u. Actions are the last axis."""
    return (beta * q + log_prior).log_softmax(-1)


def risk_mean(x: th.Tensor, tilt: float) -> th.Tensor:
    """(1/κβ) log mean exp(κβ x): the plain mean at κ = 0."""
    if tilt == 0:
        return x.mean()
    return (((tilt * x.double()).flatten().logsumexp(0) - math.log(x.numel())) / tilt).to(x.dtype)


def terminal_value(v_start: th.Tensor, reset_reward: float, reset_delay: float, theta: float, tilt: float) -> th.Tensor:
    """An ending is ``reset_delay`` steps of zero reward, and then a restart."""
    return risk_mean(v_start, tilt) + (reset_reward - reset_delay * theta)


def residual(
    reward: th.Tensor, duration: th.Tensor, theta: float, v_next: th.Tensor, q: th.Tensor, scale: float = 1.0
) -> th.Tensor:
    """δ = r − θ·duration + V(s') − Q(s,a), which is (1/β) log(û/u). Values are in units of ``scale``."""
    return (reward - theta * duration) / scale + v_next - q


def rate_correction(delta: th.Tensor, duration: th.Tensor, tilt: float) -> th.Tensor:
    """
    Newton's step in θ towards mean exp(κβδ) = 1, or mean δ = 0 at κ = 0.

    With κ = 1 and unit durations it lands on the paper's estimate, exp(βθ) = mean of exp(βr) χ(s') / u(s,a).
    """
    if tilt == 0:
        excess, time = delta.sum(), duration.sum()
    else:
        excess, time = risk_mean(delta, tilt), ((tilt * delta).flatten().softmax(0) * duration.flatten()).sum()
    return th.where(time > 0, excess / time, 0.0)


def trace_coefficient(log_pi: th.Tensor, log_mu: th.Tensor) -> th.Tensor:
    """min(1, π/μ). An unknown μ is stored as +∞, which cuts the trace."""
    return (log_pi - log_mu).clamp(min=-30.0, max=0.0).exp()


def traced_residual(delta: th.Tensor, carry: th.Tensor) -> th.Tensor:
    """
    Δ[t] = δ[t] + carry[t]·Δ[t+1], along the first axis.

    At κ = 0 every δ has mean zero at the fixed point, so the sum is unbiased whichever policy chose the actions.
    """
    total = delta.clone()
    steps, carries = total.unbind(), carry.unbind()
    for t in reversed(range(len(steps) - 1)):
        steps[t].addcmul_(carries[t], steps[t + 1])
    return total


def on_policy_weights(trace: th.Tensor, carry: th.Tensor) -> th.Tensor:
    """w[t] = trace[t] + carry[t−1]·w[t−1]: large where the policy would have taken this action and those before it."""
    return traced_residual(trace.flip(0), carry.roll(1, 0).flip(0)).flip(0)


def squared_loss(q: th.Tensor, target: th.Tensor) -> th.Tensor:
    """δ², which is least where mean δ = 0. ``q`` may hold a column for each of several critics."""
    return _mse(q, target, 1)


def risk_loss(q: th.Tensor, target: th.Tensor, tilt: th.Tensor) -> th.Tensor:
    """
    2 (exp(κβδ) − κβδ − 1) / (κβ)², which tends to δ² as κ → 0 and is least where mean exp(κβδ) = 1.

    A batch that would overflow is scaled down as a whole, which shortens the step and keeps its direction.
    """
    x = tilt * (target - q).double()
    shift = (x.detach().flatten().logsumexp(0) - math.log(x.numel()) - MAX_LOG_RATIO).clamp(min=0)
    return (2 * ((x - shift).exp() - (x + 1) * (-shift).exp()).mean() / tilt**2).to(q.dtype)


def u_loss(q: th.Tensor, target: th.Tensor, beta: th.Tensor) -> th.Tensor:
    """The paper's loss, ½ (u − û)²."""
    log_u = beta * q
    excess = (log_u.detach() - MAX_LOG_U).clamp(min=0)
    return 0.5 * squared_loss((log_u - excess).exp(), (beta * target).clamp(max=MAX_LOG_U - 1).exp())


def squash_log_density(x: th.Tensor) -> th.Tensor:
    """The log-density at x, summed over the last axis, under which tanh(x) is uniform on [−1, 1]."""
    return (math.log(2) - 2 * x - 2 * F.softplus(-2 * x)).sum(-1)


def gaussian_log_density(z: th.Tensor, log_std: th.Tensor) -> th.Tensor:
    """The log-density, summed over the last axis, of a Gaussian at z standard deviations from its mean."""
    return -(0.5 * z.square() + log_std).sum(-1) - 0.5 * math.log(2 * math.pi) * z.shape[-1]
