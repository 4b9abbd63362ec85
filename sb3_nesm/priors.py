"""A user's prior policy π0: a probability vector, a function, a torch module or a trained model."""

import copy
import math
from collections.abc import Callable
from typing import Any

import cloudpickle
import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import ActorCriticPolicy, BasePolicy
from stable_baselines3.sac.policies import SACPolicy
from torch import nn

from sb3_nesm.actions import JointActions
from sb3_nesm.heads.box import unsquash
from sb3_nesm.observations import batch_length, leaves, map_obs, take

# A function's answers are remembered, since replay asks about each observation hundreds of times.
MEMO_BYTES = 2**28
SUM_TOLERANCE = 1e-4
# The default smoothing, for a prior that names one action.
CONTROLLER_SMOOTHING = 0.05


class Source(nn.Module):
    """
    Maps a batch of observations to probabilities of the joint actions, or to Box actions scaled to [−1, 1].

    :param action_space: The action space
    """

    def __init__(self, action_space: spaces.Space):
        super().__init__()
        self.action_space: Any = action_space
        self.joint = None if isinstance(action_space, spaces.Box) else JointActions(action_space)

    def _scaled(self, actions: th.Tensor) -> th.Tensor:
        low, high = (actions.new_tensor(x.ravel().tolist()) for x in (self.action_space.low, self.action_space.high))
        return 2 * (actions.reshape(-1, len(low)) - low) / (high - low) - 1


class VectorSource(Source):
    """The same probabilities in every state."""

    probabilities: th.Tensor

    def __init__(self, action_space: spaces.Space, vector: Any):
        super().__init__(action_space)
        if self.joint is None:
            raise ValueError("With Box actions, `prior` must be a function, a torch module or a trained model.")
        try:
            self.register_buffer("probabilities", th.tensor(np.asarray(vector, dtype=np.float32)))
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"`prior` must be probabilities, a function or a trained model, not {vector!r}."
            ) from error
        check_distribution(self.probabilities[None], self.joint.n, "as given")

    def forward(self, obs: Any) -> th.Tensor:
        return self.probabilities.expand(leaves(obs)[0].shape[0], -1)


class ModuleSource(Source):
    """A torch module, called on batches of observations as floats."""

    def __init__(self, action_space: spaces.Space, module: nn.Module):
        super().__init__(action_space)
        # A trained SB3 policy holds tensors from its last pass, which deepcopy refuses.
        self.module = cloudpickle.loads(cloudpickle.dumps(module)).cpu()

    def forward(self, obs: Any) -> th.Tensor:
        out = self.module(map_obs(th.Tensor.float, obs))
        return out if self.joint else self._scaled(out)


class PolicySource(ModuleSource):
    """An SB3 policy: its action distribution if it has one over discrete actions, and else its greedy action."""

    def __init__(self, action_space: spaces.Space, policy: BasePolicy):
        if policy.action_space != action_space:
            raise ValueError(f"The prior acts in {policy.action_space}, but the environment in {action_space}.")
        super().__init__(action_space, policy)
        self.module.optimizer = None  # type: ignore[assignment]

    def forward(self, obs: Any) -> th.Tensor:
        policy: Any = self.module
        if self.joint is None:
            actions = self._mean_action(obs)
            return actions if policy.squash_output else self._scaled(actions)
        if hasattr(policy, "probabilities"):
            return policy.probabilities(obs)
        if isinstance(policy, ActorCriticPolicy):
            return self._joint_probabilities(self._actor_output(obs), self.joint.sizes)
        return nn.functional.one_hot(policy._predict(obs, deterministic=True), self.joint.n).float()

    def _mean_action(self, obs: Any) -> th.Tensor:
        """``_predict``, but without a torch distribution where that is easy, since one cannot be exported."""
        policy: Any = self.module
        if isinstance(policy, SACPolicy):
            return policy.actor.get_action_dist_params(obs)[0].tanh()
        if isinstance(policy, ActorCriticPolicy) and not policy.squash_output:
            return self._actor_output(obs)
        return policy._predict(obs, deterministic=True)  # type: ignore[no-any-return]

    def _actor_output(self, obs: Any) -> th.Tensor:
        policy: Any = self.module
        features = policy.extract_features(obs)
        latent = policy.mlp_extractor.forward_actor(features if policy.share_features_extractor else features[0])
        return policy.action_net(latent)  # type: ignore[no-any-return]

    def _joint_probabilities(self, logits: th.Tensor, sizes: list[int]) -> th.Tensor:
        if isinstance(self.action_space, spaces.MultiBinary):
            logits = th.stack([th.zeros_like(logits), logits], dim=-1).flatten(1)
        factors = [part.softmax(-1) for part in logits.split(sizes, dim=1)]
        joint = factors[0]
        for factor in factors[1:]:
            joint = (joint[:, :, None] * factor[:, None]).flatten(1)
        return joint


class FunctionSource(Source):
    """A Python function of one observation, which returns probabilities or an action."""

    def __init__(self, action_space: spaces.Space, observation_space: spaces.Space, function: Callable[[Any], Any]):
        super().__init__(action_space)
        self.observation_space, self.function = observation_space, function
        self.memo: dict[bytes, bytes] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "function": cloudpickle.dumps(self.function), "memo": {}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({**state, "function": cloudpickle.loads(state["function"])})

    def __deepcopy__(self, memo: dict[int, Any]) -> "FunctionSource":
        return FunctionSource(self.action_space, self.observation_space, self.function)

    def forward(self, obs: Any) -> th.Tensor:
        space: Any = self.observation_space
        arrays = map_obs(
            lambda part, x: x.cpu().numpy().astype(part.dtype).reshape(-1, *part.shape),
            space.spaces if isinstance(space, spaces.Dict) else space,
            obs,
        )
        n = batch_length(arrays)
        raw = np.hstack([np.ascontiguousarray(x).reshape(n, -1).view(np.uint8) for x in leaves(arrays)])
        keys = np.ascontiguousarray(raw).view(f"V{raw.shape[1]}").ravel().tolist()
        answers = list(map(self.memo.get, keys))
        for i, answer in enumerate(answers):
            if answer is None:
                answers[i] = self.memo[keys[i]] = self.memo.get(keys[i]) or self._ask(take(arrays, i)).tobytes()
        if len(self.memo) * (len(keys[0]) + len(answers[0]) + 150) > MEMO_BYTES:  # type: ignore[arg-type]
            self.memo.clear()
        out = th.frombuffer(bytearray().join(answers), dtype=th.float32).view(n, -1).to(leaves(obs)[0].device)  # type: ignore[arg-type]
        return out if self.joint else self._scaled(out)

    def _ask(self, obs: Any) -> np.ndarray:
        answer = np.asarray(self.function(obs))
        if self.joint is None:
            if answer.size != self.action_space.low.size:
                raise ValueError(f"The prior returned {answer!r}, which is no action of {self.action_space}")
        elif answer.shape == self.action_space.shape or answer.size == self.joint.table[0].size == 1 < self.joint.n:
            matches = self.joint.one_hot(answer)
            if not matches.any():
                raise ValueError(f"The prior returned {answer!r}, which is no action of {self.action_space}")
            answer = matches
        elif answer.shape != (self.joint.n,):
            raise ValueError(f"The prior returned shape {answer.shape}, not an action or {self.joint.n} probabilities")
        return answer.astype(np.float32)


def check_distribution(probabilities: th.Tensor, n_actions: int, where: str) -> None:
    """Raise a ``ValueError`` unless each row is a distribution over the actions."""
    if probabilities.shape[1:] != (n_actions,):
        shape = tuple(probabilities.shape[1:])
        raise ValueError(f"The prior must give {n_actions} probabilities, but has shape {shape} {where}.")
    valid = (probabilities.amin(1) >= 0) & ((probabilities.sum(1) - 1).abs() <= SUM_TOLERANCE)
    if not valid.all():
        row = probabilities[~valid][0].tolist()
        raise ValueError(f"The prior is no probability distribution {where}: {row} must be ≥ 0 and sum to 1.")


def make_source(prior: Any, observation_space: spaces.Space, action_space: spaces.Space) -> Source:
    """Wrap whatever the user passed as ``prior``."""
    if isinstance(prior, Source):
        return prior
    if isinstance(prior, BaseAlgorithm):
        prior = prior.policy
    if isinstance(prior, BasePolicy):
        if prior.observation_space != observation_space:
            raise ValueError(f"The prior observes {prior.observation_space}, but the model {observation_space}.")
        return PolicySource(action_space, prior)
    if isinstance(prior, nn.Module):
        return ModuleSource(action_space, prior)
    if hasattr(prior, "predict"):
        model = prior
        return FunctionSource(action_space, observation_space, lambda obs: model.predict(obs, deterministic=True)[0])
    if callable(prior):
        return FunctionSource(action_space, observation_space, prior)
    return VectorSource(action_space, prior)


def same_source(source: Source | None, prior: Any) -> bool:
    """Whether ``prior`` is known to say what ``source`` does, as when the zoo passes a YAML's vector again."""
    if isinstance(source, VectorSource) and isinstance(prior, list | tuple | np.ndarray):
        return np.array_equal(source.probabilities.numpy(), np.asarray(prior, dtype=np.float32))
    return source is prior


def mask_prior(log_prior: th.Tensor | None, allowed: th.Tensor) -> th.Tensor:
    """A mask is a zero in π0. ``None`` is the uniform prior."""
    return th.where(allowed, 0.0 if log_prior is None else log_prior, -math.inf).log_softmax(-1)


class Prior(nn.Module):
    """
    A source, smoothed, in the form that the heads take: log-probabilities, or a Gaussian before the squash.

    :param source: The user's prior
    :param smoothing: The share of the uniform policy, or for Box the Gaussian's variance.
        ``None`` smooths only where the prior names a single action, so that other zeros forbid actions for good.
    """

    def __init__(self, source: Source, smoothing: float | None):
        super().__init__()
        self.source, self.smoothing = copy.deepcopy(source).requires_grad_(False).eval(), smoothing

    def forward(self, obs: Any, where: str | None = None) -> Any:
        """
        :param obs: A batch of observations
        :param where: If given, check the source's answer, and use this to complete an error's sentence
        """
        joint = self.source.joint
        try:
            out = self.source.forward(obs)
        except ValueError as error:
            raise ValueError(f"{error} ({where or 'in replay'}).") from error
        smoothing: Any = CONTROLLER_SMOOTHING if self.smoothing is None else self.smoothing
        if joint is None:
            if where and not out.isfinite().all():
                raise ValueError(f"The prior's action is NaN or infinite {where}.")
            return unsquash(out.clamp(-0.99, 0.99)), th.full_like(out, 0.5 * math.log(smoothing))
        if where:
            check_distribution(out, joint.n, where)
        if self.smoothing is None:
            smoothing = smoothing * (out.amax(1, keepdim=True) >= 1)
        return ((1 - smoothing) * out + smoothing / joint.n).log()
