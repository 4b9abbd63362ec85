"""Steering an automatic β, and the temperature of the policy that explores."""

import math
from typing import TYPE_CHECKING

from sb3_nesm.eval.replay import Replay
from sb3_nesm.eval.scale import typical_size
from sb3_nesm.eval.schedules import youth
from sb3_nesm.networks.head import Spread

if TYPE_CHECKING:
    from sb3_nesm.eval.algorithm import EVAL

#: At this maturity an automatic β has let go of a user's prior by half.
LETTING_GO = 0.4
#: Limits on β times the reward scale: for the exploring policy under a uniform prior, and for a Box actor.
LEAST_SHARPNESS, MOST_BEHAVIOUR_SHARPNESS, MOST_BOX_SHARPNESS = 0.1, 10.0, 1e5
#: How much sharper an automatic objective is than the policy that explores. With maturity it grows as much again.
SHARPENING = 10.0
#: A Box actor's KL from the prior for each dimension under an automatic β: the usual, and the most.
BOX_DIVERGENCE, MOST_BOX_DIVERGENCE = 1.1, 5.0
#: The actor narrows further where its noise would cost more than this share of a typical reward.
NOISE_COST = 0.25


def impose_beta(model: EVAL) -> None:
    """Make a numeric ``beta`` hold in the current units."""
    if model.beta == "auto":
        return
    state = model.policy.state
    if not model.normalize_values and not state.clock.updates:
        state.scale.value = 1 / model.beta  # so that the network's output is log u
    temperature = state.temperature
    softening = temperature.behaviour_sharpness / temperature.sharpness
    temperature.sharpness = model.beta * state.scale.value
    temperature.behaviour_sharpness = softening * temperature.sharpness


def steer(model: EVAL, replay: Replay, rounds: float) -> None:
    """Move the temperatures by what the online network makes of some replayed states, over so many full rounds."""
    temperature, maturity = model.policy.state.temperature, model.maturity
    spread = model.policy.online.spread(*replay.sample(), temperature.sharpness, temperature.behaviour_sharpness)
    temperature.entropy = spread.entropy
    freedom = 1.0 if model.prior is None else (maturity + 1e-4) / (maturity + LETTING_GO)
    (_steer_choices if model.policy.choices else _steer_box)(model, spread, rounds, freedom)


def _steer_choices(model: EVAL, spread: Spread, rounds: float, freedom: float) -> None:
    """Steer the exploring policy's entropy, and keep an automatic β sharper than that policy."""
    temperature, entropy = model.policy.state.temperature, model.behaviour_entropy
    # Each dimension's share of the rewards is smaller, and the costs of exploring them add up.
    dimensions = model.policy.online.n_dimensions
    error = 1 - (0.5 if entropy is None else entropy) - spread.divergence
    soft = temperature.behaviour_sharpness * math.exp(0.2 * rounds * max(error, -1.0))
    # It takes a sharper β to overrule a confident prior.
    most = MOST_BEHAVIOUR_SHARPNESS * dimensions / max(spread.prior_softness, 0.05) ** 1.5
    if model.beta == "auto":
        soft = min(max(soft, LEAST_SHARPNESS), most * freedom)
        temperature.sharpness = soft * (1 + freedom * spread.prior_softness * (SHARPENING - 1))
        if model.prior is None:
            # The KL cost is paid by the step, so it would favour long steps and states with few allowed actions.
            temperature.sharpness *= min(max(1.0, 2 * model.maturity) ** 2, SHARPENING)
    else:
        soft = min(max(soft, LEAST_SHARPNESS * min(1.0, temperature.sharpness)), most, temperature.sharpness)
    temperature.behaviour_sharpness = temperature.sharpness if entropy is None else soft


def _steer_box(model: EVAL, spread: Spread, rounds: float, freedom: float) -> None:
    """Steer an automatic β by the actor's width. Under a fixed one, explore more widely where the actor is narrow."""
    state, dimensions, widening = model.policy.state, model.policy.online.n_dimensions, 0.0
    temperature, young = state.temperature, youth(model.maturity)
    if model.beta != "auto":
        if model.behaviour_entropy is not None:
            widening = max(0.0, spread.divergence - 2 * (1 - model.behaviour_entropy))
    else:
        freedom *= min(1.0, model.maturity / model.sizes.ramp)
        if model.target_entropy != "auto":
            error = freedom * (math.log(2) - model.target_entropy / dimensions) - spread.divergence
        else:
            error = freedom * BOX_DIVERGENCE - spread.divergence
            if size := typical_size(state.scale.recent_mean, state.scale.recent_variance):
                # Near its peak, a Gaussian's noise costs 1/(2β) a dimension. A large task must bear it longer.
                care = freedom * (1 - state.fit.curious) * (1 - young * model.sizes.size**2)
                excess = care * dimensions / (2 * state.beta * NOISE_COST * size)
                error = max(error, min(excess - 1, MOST_BOX_DIVERGENCE - spread.divergence))
        sharpness = temperature.sharpness * math.exp(0.1 * rounds * min(max(error, -1.0), 1.0))
        temperature.sharpness = min(max(sharpness, LEAST_SHARPNESS), MOST_BOX_SHARPNESS)
    if model.curiosity and model.prior is None:  # while the rewards give no direction, a narrow actor finds nothing
        widening = max(widening, young * state.fit.curious * spread.divergence)
    temperature.behaviour_sharpness = temperature.sharpness * math.exp(-2 * min(widening, 5.0))
