"""A round's windows, and the lagged network's view of them in one batched pass, laid out for the equations."""

import math
from collections.abc import Sequence
from operator import itemgetter
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch as th

from sb3_nesm.buffers import WindowBuffer, Windows, sample_steps
from sb3_nesm.common.spaces import count_numbers
from sb3_nesm.eval import curiosity, endings
from sb3_nesm.eval.compile import BatchGraph, suits_graph
from sb3_nesm.eval.equations import next_value, trace_coefficient
from sb3_nesm.eval.replay import Replay, map_states
from sb3_nesm.eval.scale import tame_outliers
from sb3_nesm.eval.schedules import ROUND_STEPS, youth
from sb3_nesm.networks.head import Evaluation, Head, Temperatures

if TYPE_CHECKING:
    from sb3_nesm.eval.algorithm import EVAL

# Each target serves in this many batches, which halves the cost of computing targets.
TARGET_USES = 2
# A small sample is cut into at least this many windows, since the steps of one window are much alike.
LEAST_WINDOWS = 8
# For choices, or an exact objective, this share of the windows is drawn evenly, lest a rare action be forgotten.
EVEN_SHARE = 0.25
# A round holds about this many numbers at most, or one batch if that is more.
ROUND_NUMBERS = 2**25
# On a CPU, a pass takes rows in pieces whose activations stay in the cache.
CACHED_NUMBERS, LEAST_ROWS = 2**16, 64
# A compiled pass takes this many rows at a time, and this many such batches in a call.
GRAPH_ROWS, GRAPH_SLOTS = 128, 40


class Steps(NamedTuple):
    """Arrays of shape (length, windows). Values and rewards are in units of the reward scale."""

    #: With what an ending pays.
    reward: np.ndarray
    #: With the part of an ending's delay that θ is charged for.
    duration: np.ndarray
    #: V(s'), or after an ending V of the start states.
    v_next: np.ndarray
    #: min(1, π/μ).
    trace: np.ndarray
    #: How much of the next step's residual each step takes on.
    carry: np.ndarray
    evaluation: Evaluation


def following(steps: np.ndarray) -> np.ndarray:
    """What the next step of the window holds. The last step's is meaningless."""
    return np.concatenate([steps[1:], steps[:1]])


class Targets:
    """
    Samples a model's replay buffer, and passes the samples through a frozen network.

    :param model: The model
    """

    def __init__(self, model: EVAL):
        self.model, head = model, model.policy.online
        self._graphs: dict[Any, BatchGraph] = {}
        self._temperatures = th.ones(len(Temperatures._fields))
        encoder, observed = head.encoder, count_numbers(model.observation_space)
        features = encoder.features_dim if encoder.weightless and not encoder.lookup else 0
        self._held_numbers = observed + 4 * (features + head.input_numbers)
        self._cached_rows = max(LEAST_ROWS, CACHED_NUMBERS // max(head.hidden_numbers, observed))

    def longest_round(self, batch_size: int) -> int:
        """The most gradient steps that a round may have."""
        return min(ROUND_STEPS, max(1, ROUND_NUMBERS // (self._held_numbers * batch_size)))

    def sample(self, n: int, batch_size: int, newest: int = 0) -> Windows:
        """The windows for ``n`` gradient steps. If ``newest`` is given, they come from so many of the newest steps."""
        model, size = self.model, max(batch_size, n * batch_size // TARGET_USES)
        buffer, state = model.replay_buffer, model.policy.state
        if isinstance(buffer, WindowBuffer):
            # Only at κ = 0 do the residuals have mean zero, so that they can be summed.
            length = max(1, min(1 if model.risk else model.n_steps, size // LEAST_WINDOWS))
            # The newer steps of a log are no closer to the policy than the older.
            lived = min(1.0, state.clock.experience / (buffer.size() * buffer.n_envs))
            recency = model.recency * lived * min(1.0, state.clock.experience / model.sizes.recency_steps)
            even = EVEN_SHARE * bool(model.policy.choices or model.beta != "auto")
            windows = buffer.sample_windows(math.ceil(size / length), length, model._rng, recency, even, newest)
        else:
            windows = sample_steps(buffer, size)
        return tame_outliers(state.scale, windows) if model.beta == "auto" else windows

    def steps(self, replay: Replay, head: Head, measuring: bool = False) -> Steps:
        """
        Each observation passes through the network once: within a window, V(s') is the next step's V(s).

        :param replay: The windows
        :param head: The network
        :param measuring: Whether the steps are to measure the rate, and so leave out what only helps to learn
        """
        model, windows, size, state = self.model, replay.windows, replay.size, replay.policy.state
        automatic, young = model.beta == "auto", 0.0 if measuring else youth(model.maturity)
        end = endings.ending(state, model.fixed_delay, model.reset_reward, young * automatic, windows.rewards)
        anchoring = model.seeks_return and model.maturity >= 1 and state.episodes.delay > endings.USUAL_DELAY
        restarts = windows.terminated.any() or ((end.hazard or anchoring) and model._starts["obs"] is not None)
        states = replay.with_boundary(model._starts if restarts else None)
        columns = self._pass(head, replay.swapped, *states, greedy=measuring and automatic)
        evaluation = Evaluation(*(column[:size].reshape(replay.shape) for column in columns))
        v_boundary, n_cuts = Evaluation(*columns).value[size:], len(windows.cuts)
        v_next = following(evaluation.value)
        v_next.put(windows.cuts, v_boundary[:n_cuts])

        trace = trace_coefficient(evaluation.log_pi, windows.log_mu)
        reward, duration, carry = windows.rewards, windows.durations, following(trace) * windows.continues
        if restarts:
            if not measuring:
                end = endings.anchor(state, end, float(v_boundary[n_cuts:].mean()), anchoring)
            ending = np.maximum(windows.terminated, np.float32(end.hazard))
            v_next = next_value(v_next, ending, v_boundary[n_cuts:], model.risk * state.temperature.sharpness)
            reward = reward + end.reward * ending + np.float32(model.reset_reward) * windows.terminated
            duration, carry = duration + end.time * ending, (1 - end.hazard) * carry
        reward = reward / state.scale.value
        # Before the first update the normalisers know nothing.
        if young and state.fit.curious and state.clock.updates:
            reward += young * model.curiosity * state.fit.curious * curiosity.novelty(replay)
        if windows.cut_masks is not None:  # the mask after a truncation is unknown, so that step's residual is zero
            usable = np.ones(replay.shape, dtype=bool)
            usable.put(windows.cuts, windows.cut_masks.max(1))
            reward, duration, v_next = reward * usable, duration * usable, np.where(usable, v_next, evaluation.q)
        return Steps(reward, duration, v_next, trace, carry, evaluation)

    def _pass(
        self, head: Head, swapped: Head | None, obs: Any, actions: th.Tensor, base: Any, greedy: bool
    ) -> list[Any]:
        inputs, temperatures = head.evaluation_inputs(actions, base, greedy), self.model.policy.temperatures
        # Each graph takes seconds to compile, which the few passes of the averaged network would not repay.
        if self.model.compile and suits_graph(head) and head is self.model.policy.lagged:
            return [column.numpy() for column in self._compiled_pass(head, swapped, obs, inputs, temperatures)]
        rows = self._cached_rows * (1 if actions.is_cpu else 16)
        slices = (itemgetter(slice(i, i + rows)) for i in range(0, len(actions), rows))
        pieces = [head.evaluate(map_states(cut, obs), list(map(cut, inputs)), swapped, temperatures) for cut in slices]
        return [th.cat(column).numpy(force=True) for column in zip(*pieces, strict=True)]

    def _compiled_pass(
        self, head: Head, swapped: Head | None, obs: th.Tensor, inputs: list[th.Tensor], temperatures: Temperatures
    ) -> Sequence[th.Tensor]:
        self._temperatures.numpy()[:] = temperatures
        state = [
            self._temperatures,
            *head.tensors(),
            *(() if swapped is None or swapped is head else swapped.tensors()),
        ]
        if (key := (swapped, len(inputs))) not in self._graphs:

            def evaluate(obs: th.Tensor, *inputs: th.Tensor) -> Evaluation:
                return head.evaluate(obs, inputs, swapped, Temperatures(*self._temperatures))

            self._graphs[key] = BatchGraph(evaluate, state, (obs, *inputs), GRAPH_ROWS, GRAPH_SLOTS)
        return self._graphs[key](state, obs, *inputs)
