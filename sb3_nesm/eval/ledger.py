"""What the environments have paid, and which of them are trying the deterministic policy."""

from typing import TYPE_CHECKING, Any

import numpy as np

from sb3_nesm.eval import endings, rate
from sb3_nesm.eval.scale import note_rewards
from sb3_nesm.eval.schedules import STATISTICS_SPAN, recent_weight

if TYPE_CHECKING:
    from sb3_nesm.eval.algorithm import EVAL

#: This share of the steps of an episodic task go to trials.
TRIAL_SHARE = 0.125
#: A trial is an episode, or this many steps of a longer one.
LONGEST_STINT = 2000
#: A trial is corrected for the luck of its start state, unless episodes are shorter than this and more than that.
SHORT_EPISODE, MANY_EPISODES = 8, 10_000
# The steps are folded into the model's statistics before each round, and at least this often.
MOST_UNREVIEWED = 4096


def note_stored(model: EVAL, rewards: np.ndarray, durations: Any, ends: tuple[Any, Any]) -> None:
    """Fold steps into the model's running statistics, where ``ends`` counts their terminations and truncations."""
    state, n = model.policy.state, len(rewards)
    weight = recent_weight(n, state.clock.experience) if state.episodes.time else 1.0
    note_rewards(state.scale, rewards, weight)
    endings.note_steps(
        state.episodes,
        n,
        float(rewards.sum(dtype=np.float64)),
        float(np.sum(durations)),
        (int(ends[0]), int(ends[1])),
        weight,
    )


def note_buffer(model: EVAL) -> None:
    """Let a model with no steps of its own behind it take in those of its replay buffer."""
    buffer: Any = model.replay_buffer
    if (n := buffer.size()) and not model.policy.state.episodes.time:
        done, truncated = buffer.dones[:n] > 0, buffer.timeouts[:n] > 0
        rewards, ends = buffer.rewards[:n].ravel(), ((done & ~truncated).sum(), (done & truncated).sum())
        note_stored(model, rewards, buffer.durations[:n] if hasattr(buffer, "durations") else len(rewards), ends)


class Ledger:
    """
    Keeps totals for the log and for the model's statistics, at the cost of a few additions a step.

    :param model: The model
    """

    def __init__(self, model: EVAL):
        self.model = model
        #: Steps, reward, time, terminations and truncations since the last line of the log.
        self.unlogged = [0.0] * 5
        self._rewards: list[float] = []
        self._time, self._ends, self._owed = 0.0, [0, 0], 0.0
        self.restart()

    def restart(self) -> None:
        """Begin a new episode in each environment."""
        n = self.model.n_envs
        #: The environments that are on trial, with the steps, reward and time of that trial so far.
        self.on_trial: dict[int, list[float]] = {}
        self._returns, self._lengths, self._tried = [0.0] * n, [0] * n, [False] * n

    def note(self, rewards: list[float], durations: list[float] | None, ended: dict[int, bool]) -> None:
        """Take in a step of each environment, and for those that ended, whether by a truncation."""
        self._rewards += rewards
        self._time += len(rewards) if durations is None else sum(durations)
        for i, totals in self.on_trial.items():
            self._owed -= 1
            for j, amount in enumerate((1, rewards[i], 1 if durations is None else durations[i])):
                totals[j] += amount
        for i, reward in enumerate(rewards):
            self._returns[i] += reward
            self._lengths[i] += 1
            if i in ended:
                self._end_episode(i, ended[i])
            if self._lengths[i] % LONGEST_STINT == 0:
                self._begin_stint(i, list(ended))
        if len(self._rewards) >= MOST_UNREVIEWED:
            self.review()

    def _end_episode(self, i: int, truncated: bool) -> None:
        state = self.model.policy.state
        self._ends[truncated] += 1
        if not self._tried[i]:
            endings.note_episode(state.episodes, self._returns[i], self._lengths[i], STATISTICS_SPAN * state.clock.age)
        self._returns[i], self._lengths[i], self._tried[i] = 0.0, 0, False

    def _begin_stint(self, i: int, restarted: list[int]) -> None:
        state = self.model.policy.state
        if i in self.on_trial:  # it counts only whole, since its rewards may all come at one end
            steps, reward, time = self.on_trial.pop(i)
            rate.note_trial(state.rate, steps, reward, time, TRIAL_SHARE * state.clock.age)
        length = min(state.episodes.mean_length or LONGEST_STINT, LONGEST_STINT)
        if self._owed > length * (len(self.on_trial) + 1):  # a trial is paid for in advance
            # Trials may be too many to need this, or to afford it.
            plenty = state.episodes.mean_length < SHORT_EPISODE and state.episodes.endings > MANY_EPISODES
            lucky = i in restarted and not plenty and state.episodes.mean_length <= LONGEST_STINT
            luck = rate.start_luck(self.model, len(restarted) - restarted.index(i)) if lucky else 0.0
            self.on_trial[i], self._tried[i] = [0.0, -luck, 0.0], True

    @property
    def unlogged_steps(self) -> float:
        """The steps since the last line of the log."""
        return self.unlogged[0] + len(self._rewards)

    def review(self) -> None:
        """Fold the steps since the last call into the model's statistics."""
        if not (n := len(self._rewards)):
            return
        model, state = self.model, self.model.policy.state
        note_stored(model, np.array(self._rewards), self._time, (self._ends[0], self._ends[1]))
        totals = n, sum(self._rewards), self._time, *self._ends
        self.unlogged = [a + b for a, b in zip(self.unlogged, totals, strict=True)]
        if model.seeks_return:
            endings.steer_delay(state, n / model.sizes.patience, model.maturity >= 1)
        if model.holds_trials:
            self._owed += TRIAL_SHARE * n * (state.clock.updates > 0 and model.maturity >= model.sizes.ramp)
        self._rewards, self._time, self._ends = [], 0.0, [0, 0]

    def record(self) -> None:
        """Put what has happened since the last line into the log."""
        self.review()
        (_, reward, time, terminated, truncated), self.unlogged = self.unlogged, [0.0] * 5
        if time:
            self.model.logger.record("rollout/reward_rate", reward / time)
        if terminated + truncated:
            self.model.logger.record("rollout/terminated_share", terminated / (terminated + truncated))
