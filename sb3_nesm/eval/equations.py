"""
The equations of EVAL, as pure functions: of tensors next to the networks, and of arrays from there to the targets.

Everything is in log space: ``q`` is (1/β) log u and ``v`` is (1/β) log χ. ``tilt`` is the product κβ of the risk and β.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch as th
from torch.nn import functional as F

# Past this log of a batch's mean exp(κβδ), the step is shortened instead of overflowing.
MAX_LOG_RATIO = 4.0
# The loss on u cannot represent more than this in single precision, once squared.
MAX_LOG_U = 20.0

#: Takes the outputs, their targets and β, and gives a loss for each.
Loss = Callable[[th.Tensor, th.Tensor, th.Tensor], th.Tensor]


def soft_value(q: th.Tensor, log_prior: th.Tensor | float, beta: Any) -> th.Tensor:
    """V(s) = (1/β) log χ(s), where χ(s) = Σ π0(a|s) u(s,a). Actions are the last axis."""
    return (beta * q + log_prior).logsumexp(-1) / beta


def log_posterior(q: th.Tensor, log_prior: th.Tensor | float, beta: Any) -> th.Tensor:
    """log π(a|s), where π ∝ π0 u. Actions are the last axis."""
    return (beta * q + log_prior).log_softmax(-1)


def swapped_prior(q: th.Tensor, log_base: th.Tensor | float, beta: Any, swapped_beta: Any, floor: Any) -> th.Tensor:
    """PPI's (1/β) log(π0 / base), where π0 is the posterior that ``q`` gave at the swap, with a floor under it."""
    ratio = swapped_beta * (q - soft_value(q, log_base, swapped_beta)[..., None])
    return ((1 - floor) * ratio.clamp(min=-40, max=40).exp() + floor).log() / beta


def risk_mean(x: np.ndarray, tilt: float) -> Any:
    """(1/κβ) log mean exp(κβ x) over the last axis: the plain mean at κ = 0."""
    if tilt == 0:
        return x.sum(-1) / x.shape[-1]
    tilted = tilt * x.astype(np.float64)
    top = tilted.max(-1)
    return (top + np.log(np.exp(tilted - top[..., None]).mean(-1))) / tilt


def next_value(v_next: np.ndarray, ending: np.ndarray, v_start: np.ndarray, tilt: float) -> np.ndarray:
    """V after a step that ends its episode with this probability: an ending leads to the start states."""
    return np.where(ending >= 1, 0.0, (1 - ending) * v_next) + ending * np.float32(risk_mean(v_start, tilt))


def residual(reward: np.ndarray, duration: np.ndarray, theta: float, v_next: np.ndarray, q: np.ndarray) -> np.ndarray:
    """δ = r − θ·duration + V(s') − Q(s,a), which is (1/β) log(û/u) for the paper's target û = exp(β(r − θ)) χ(s')."""
    return reward - theta * duration + v_next - q


def target(output: np.ndarray, delta: np.ndarray, carry: np.ndarray) -> np.ndarray:
    """(1/β) log û, summed along each window: the lagged output plus its traced residual."""
    return output + traced_residual(delta, carry)


def rate_correction(delta: np.ndarray, duration: np.ndarray, tilt: float) -> Any:
    """
    Newton's step in θ towards mean exp(κβδ) = 1, or mean δ = 0 at κ = 0. Steps are the last axis.

    With κ = 1 and unit durations it lands on the paper's estimate, exp(βθ) = mean of exp(βr) χ(s') / u(s,a).
    """
    excess = risk_mean(delta, tilt)
    time = risk_mean(duration * np.exp(tilt * (delta - excess[..., None])) if tilt else duration, 0)
    return excess / np.where(time > 0, time, np.inf)


def trace_coefficient(log_pi: np.ndarray, log_mu: np.ndarray) -> np.ndarray:
    """min(1, π/μ). An unknown μ is stored as +∞, which cuts the trace."""
    return np.exp((log_pi - log_mu).clip(-30.0, 0.0))


def traced_residual(delta: np.ndarray, carry: np.ndarray) -> np.ndarray:
    """
    Δ[t] = δ[t] + carry[t]·Δ[t+1], along the first axis.

    At κ = 0 every δ has mean zero at the fixed point, so the sum is unbiased whichever policy chose the actions.
    """
    total, carry, reach = delta.copy(), carry[:-1], 1
    while reach < len(total):  # each pass doubles the steps summed
        total[:-reach] += carry * total[reach:]
        carry, reach = carry[:-reach] * carry[reach:], 2 * reach
    return total


def on_policy_weights(trace: np.ndarray, carry: np.ndarray) -> np.ndarray:
    """w[t] = trace[t] + carry[t−1]·w[t−1]: large where the policy would have taken this action and those before it."""
    return traced_residual(trace[::-1], np.roll(carry, 1, 0)[::-1])[::-1]


def loss_for(name: str, risk: float) -> Loss:
    """The paper's loss for ``loss="u"``. Otherwise the one whose least is where mean exp(κβδ) = 1."""
    if name == "u":
        return u_loss
    return (lambda q, target, beta: risk_loss(q, target, risk * beta)) if risk else squared_loss


def squared_loss(q: th.Tensor, target: th.Tensor, beta: Any = None) -> th.Tensor:
    """δ² for each step, whose mean is least where mean δ = 0. ``q`` may hold a column for each of several critics."""
    return (q - target).square()


def risk_loss(q: th.Tensor, target: th.Tensor, tilt: th.Tensor) -> th.Tensor:
    """
    2 (exp(κβδ) − κβδ − 1) / (κβ)², which tends to δ² as κ → 0 and whose mean is least where mean exp(κβδ) = 1.

    A batch that would overflow is scaled down as a whole, which shortens the step and keeps its direction.
    """
    x = tilt * (target - q).double()
    shift = (x.detach().flatten().logsumexp(0) - math.log(x.numel()) - MAX_LOG_RATIO).clamp(min=0)
    return (2 * ((x - shift).exp() - (x + 1) * (-shift).exp()) / tilt**2).to(q.dtype)


def u_loss(q: th.Tensor, target: th.Tensor, beta: th.Tensor) -> th.Tensor:
    """The paper's loss, ½ (u − û)²."""
    log_u = beta * q
    excess = (log_u.detach() - MAX_LOG_U).clamp(min=0)
    return 0.5 * squared_loss((log_u - excess).exp(), (beta * target).clamp(max=MAX_LOG_U - 1).exp())


def squash_log_density(x: th.Tensor) -> th.Tensor:
    """The log-density at x, summed over the last axis, under which tanh(x) is uniform on [−1, 1]."""
    return (math.log(2) - 2 * x - 2 * F.softplus(-2 * x)).sum(-1)


def gaussian_log_density(z: Any, log_std: Any) -> Any:
    """The log-density, summed over the last axis, of a Gaussian at z standard deviations. Arrays or tensors."""
    return -(0.5 * z * z + log_std).sum(-1) - 0.5 * math.log(2 * math.pi) * z.shape[-1]
