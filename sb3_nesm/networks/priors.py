"""A user's prior policy π0: a probability vector, a function, a torch module or a trained model."""

import base64
import copy
import math
from collections.abc import Callable
from typing import Any

import cloudpickle
import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.base_class import BaseAlgorithm
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.vec_env import VecNormalize
from stable_baselines3.sac.policies import SACPolicy
from torch import nn

from sb3_nesm.common.actions import Choices, Scaling
from sb3_nesm.common.spaces import batch_length, leaves, map_obs, shaped_as, take
from sb3_nesm.networks.box import unsquash

# A function's answers are remembered, since replay asks about each observation hundreds of times.
MEMO_BYTES = 2**28
# The default smoothing, for a prior that names one action.
CONTROLLER_SMOOTHING = 0.05

#: A prior as it is saved: its ``kind``, and its ``probabilities`` or the user's object ``pickled``. For a model,
#: ``trained_on`` is the normalisation that it learned under, and ``given`` that of the observations that EVAL sees.
Description = dict[str, Any]


def normalization(env: VecNormalize | None) -> dict[str, Any]:
    """What a ``VecNormalize`` does to observations, which follows its statistics as they change. Empty for nothing."""
    if env is None or not env.norm_obs:
        return {}
    return {"statistics": env.obs_rms, "epsilon": env.epsilon, "clip": env.clip_obs}


def normalize(obs: Any, how: dict[str, Any], undo: bool = False) -> Any:
    """Apply a :func:`normalization` to a batch of tensors, or undo it as far as it did not clip."""
    if not how:
        return obs
    parts, statistics = (dict(x) if isinstance(x, dict) else {None: x} for x in (obs, how["statistics"]))
    for key, running in statistics.items():
        x = parts[key].double()
        mean, std = (th.tensor(y, device=x.device) for y in (running.mean, np.sqrt(running.var + how["epsilon"])))
        parts[key] = (x * std + mean if undo else ((x - mean) / std).clamp(-how["clip"], how["clip"])).float()
    return parts.get(None, parts)


def pickled(kind: str, thing: Any) -> Description:
    """The description of a user's function, module or policy. It is a copy of what they are now."""
    return {"kind": kind, "pickled": base64.b64encode(cloudpickle.dumps(thing)).decode()}


def describe(prior: Any, observation_space: spaces.Space, action_space: spaces.Space) -> Description:
    """Whatever the user passed as ``prior``, as plain settings."""
    if isinstance(prior, dict) and "kind" in prior:
        return prior
    if isinstance(prior, BaseAlgorithm):
        description = describe(prior.policy, observation_space, action_space)
        if prior.get_env() is not None:
            description["trained_on"] = copy.deepcopy(normalization(prior.get_vec_normalize_env()))
        if getattr(prior, "needs_vec_normalize", False) and not description.get("trained_on"):
            raise ValueError("The prior learned under VecNormalize: load it with env=VecNormalize.load(...).")
        return description
    if isinstance(prior, BasePolicy):
        if prior.observation_space != observation_space:
            raise ValueError(f"The prior observes {prior.observation_space}, but the model {observation_space}.")
        if prior.action_space != action_space:
            raise ValueError(f"The prior acts in {prior.action_space}, but the environment in {action_space}.")
        if hasattr(prior, "lstm_actor"):
            raise ValueError("A recurrent policy cannot be the prior, which must depend on the observation alone.")
    if isinstance(prior, nn.Module):
        # A trained SB3 policy holds tensors from its last pass, which deepcopy refuses.
        module = cloudpickle.loads(cloudpickle.dumps(prior)).cpu()
        if isinstance(getattr(module, "optimizer", None), th.optim.Optimizer):
            module.optimizer.state.clear()
        return pickled("policy" if isinstance(prior, BasePolicy) else "module", module)
    if callable(prior) or hasattr(prior, "predict"):
        return pickled("function", prior)
    try:
        return {"kind": "vector", "probabilities": np.asarray(prior, dtype=np.float32).tolist()}
    except (TypeError, ValueError) as error:
        raise ValueError(f"`prior` must be probabilities, a function or a trained model, not {prior!r}.") from error


class Source(nn.Module):
    """
    Maps a batch of observations to Box actions scaled to [−1, 1], or to probabilities: of the joint actions, or of
    each dimension's choices side by side.

    :param actions: The action space
    :param thing: The user's vector, module, policy or function
    """

    def __init__(self, actions: Any, thing: Any):
        super().__init__()
        self.actions, self.thing, self.discrete = actions, thing, isinstance(actions, Choices)


class VectorSource(Source):
    """The same probabilities in every state."""

    def forward(self, obs: Any) -> th.Tensor:
        first = leaves(obs)[0]
        return self.thing.to(first.device).expand(first.shape[0], -1)


class ModuleSource(Source):
    """A torch module, called on batches of observations as floats."""

    def forward(self, obs: Any) -> th.Tensor:
        out = self.thing(map_obs(th.Tensor.float, obs))
        return out if self.discrete else self.actions.scaled(out)


class PolicySource(Source):
    """An SB3 policy: its action distribution if it has one over discrete actions, and else its greedy action."""

    def forward(self, obs: Any) -> th.Tensor:
        policy = self.thing
        # A torch distribution cannot be exported, so the usual policies are read before they make one.
        logits = self._actor_output(obs) if hasattr(policy, "action_net") and not policy.squash_output else None
        if isinstance(policy, SACPolicy):
            out = policy.actor.get_action_dist_params(obs)[0].tanh()
        elif logits is not None and self.discrete and not isinstance(policy.action_space, spaces.Box):
            return self._probabilities(logits)
        elif getattr(policy, "lists_actions", False):
            return policy.probabilities(obs)
        else:
            out = policy._predict(obs, deterministic=True) if logits is None else logits
        if not self.discrete:
            return out.flatten(1) if policy.squash_output else self.actions.scaled(out)
        sizes = th.tensor(self.actions.sizes, device=out.device)
        parts = out.reshape(-1, len(sizes))
        if policy.squash_output:
            parts = (parts + 1) / 2 * (sizes - 1)
        elif isinstance(policy.action_space, spaces.Box) or hasattr(policy, "lists_actions"):
            parts = parts - th.tensor(self.actions.start, device=out.device)
        picks = th.minimum(parts.float().round().clamp(min=0), sizes - 1).unbind(1)
        ranges = (th.arange(size, device=out.device) for size in self.actions.sizes)
        return self._side_by_side(
            [(part[:, None] == values).float() for part, values in zip(picks, ranges, strict=True)]
        )

    def _actor_output(self, obs: Any) -> th.Tensor:
        policy = self.thing
        features = policy.extract_features(obs)
        latent = policy.mlp_extractor.forward_actor(features if policy.share_features_extractor else features[0])
        return policy.action_net(latent)

    def _probabilities(self, logits: th.Tensor) -> th.Tensor:
        if logits.shape[1] < self.actions.width:  # one logit for each bit
            logits = th.stack([th.zeros_like(logits), logits], dim=-1).flatten(1)
        return self._side_by_side([part.softmax(-1) for part in logits.split(self.actions.sizes, dim=1)])

    def _side_by_side(self, factors: list[th.Tensor]) -> th.Tensor:
        out = th.cat(factors, dim=1)
        return self.actions.joined(out) if self.actions.n == self.actions.width else out


class FunctionSource(Source):
    """A Python function of one observation, which returns probabilities or an action."""

    def __init__(self, actions: Any, function: Callable[[Any], Any], observation_space: spaces.Space):
        super().__init__(actions, function)
        self.observation_space = observation_space
        self.memo: dict[bytes, bytes] = {}

    def forward(self, obs: Any) -> th.Tensor:
        space: Any = self.observation_space
        parts = space.spaces if isinstance(space, spaces.Dict) else space
        arrays = map_obs(lambda part, x: x.cpu().numpy().astype(part.dtype), parts, shaped_as(space, obs))
        n = batch_length(arrays)
        raw = np.hstack([np.ascontiguousarray(x).reshape(n, -1).view(np.uint8) for x in leaves(arrays)])
        keys = np.ascontiguousarray(raw).view(f"V{raw.shape[1]}").ravel().tolist()
        answers: list[Any] = list(map(self.memo.get, keys))
        for i, answer in enumerate(answers):
            if answer is None:
                answers[i] = self.memo[keys[i]] = self.memo.get(keys[i]) or self._ask(take(arrays, i)).tobytes()
        if len(self.memo) * (len(keys[0]) + len(answers[0]) + 150) > MEMO_BYTES:
            self.memo.clear()
        if len(set(map(len, answers))) > 1:  # some are side by side, and some joint
            rows = (np.frombuffer(answer, np.float32)[None] for answer in answers)
            answers = [(row if row.size == self.actions.n else self.actions.joined(row)).tobytes() for row in rows]
        out = th.frombuffer(bytearray().join(answers), dtype=th.float32).view(n, -1).to(leaves(obs)[0].device)
        return out if self.discrete else self.actions.scaled(out)

    def _ask(self, obs: Any) -> np.ndarray:
        answer = np.asarray(self.thing(obs))
        if self.discrete:
            answer = self.actions.read_answer(answer, "The prior")
        elif answer.size != self.actions.n_dimensions:
            raise ValueError(f"The prior returned {answer!r}, which is no action of {self.actions.space}")
        return answer.astype(np.float32)


def make_source(description: Description, observation_space: spaces.Space, actions: Choices | Scaling) -> Source:
    """The module that answers for a prior."""
    if description["kind"] == "vector":
        if isinstance(actions, Scaling):
            raise ValueError("With Box actions, `prior` must be a function, a torch module or a trained model.")
        probabilities = np.array(description["probabilities"], np.float32)
        actions.check_distribution(probabilities[None], "The prior", "as given")
        return VectorSource(actions, th.tensor(probabilities))
    thing = cloudpickle.loads(base64.b64decode(description["pickled"]))
    if description["kind"] == "function":
        if getattr(thing, "__qualname__", "") == "describe.<locals>.<lambda>":  # how releases before 0.6 held a model
            thing = thing.__defaults__[0]
        function = (lambda obs: thing.predict(obs, deterministic=True)[0]) if hasattr(thing, "predict") else thing
        return FunctionSource(actions, function, observation_space)
    return (PolicySource if description["kind"] == "policy" else ModuleSource)(actions, thing)


class Prior(nn.Module):
    """
    A source, smoothed, in the form that the heads take: log-probabilities, or a Gaussian before the squash.

    :param description: The user's prior
    :param observation_space: The observation space
    :param actions: The action space
    :param smoothing: The share of the uniform policy, or for Box the Gaussian's variance.
        ``None`` smooths only where the prior names a single action, so that other zeros forbid actions for good.
    :param joint: Whether probabilities must be those of the joint actions
    """

    def __init__(
        self, description: Description, observation_space: Any, actions: Any, smoothing: float | None, joint: bool
    ):
        super().__init__()
        self.description, self.space, self.smoothing, self.joint = description, observation_space, smoothing, joint
        self.source = make_source(description, observation_space, actions).requires_grad_(False).eval()

    def forward(self, obs: Any, where: str | None = None) -> Any:
        """
        :param obs: A batch of observations
        :param where: If given, check the source's answer, and use this to complete an error's sentence
        """
        actions, obs = self.source.actions, shaped_as(self.space, obs)
        if "trained_on" in self.description:
            obs = normalize(normalize(obs, self.description.get("given", {}), True), self.description["trained_on"])
        try:
            out = self.source.forward(obs)
        except ValueError as error:
            raise ValueError(f"{error} ({where or 'in replay'}).") from error
        smoothing: Any = CONTROLLER_SMOOTHING if self.smoothing is None else self.smoothing
        if not self.source.discrete:
            if where and not out.isfinite().all():
                raise ValueError(f"The prior's action is NaN or infinite {where}.")
            return unsquash(out.clamp(-0.99, 0.99)), th.full_like(out, 0.5 * math.log(smoothing))
        if where:
            actions.check_distribution(out.numpy(force=True), "The prior", where)
        if self.joint and out.shape[1] != actions.n:
            out = actions.joined(out)
        sizes = [actions.n] if out.shape[1] == actions.n else actions.sizes
        if self.smoothing is None:
            smoothing = smoothing * ((out >= 1).sum(1, keepdim=True) >= len(sizes))
        uniform = 1 / sizes[0] if len(sizes) == 1 else out.new_tensor((1 / np.repeat(sizes, sizes)).tolist())
        return ((1 - smoothing) * out + smoothing * uniform).log()


def mask_prior(log_prior: th.Tensor | None, masks: th.Tensor, choices: Choices, joint: bool) -> th.Tensor:
    """A mask is a zero in π0. ``None`` is the uniform prior. The head normalises choices side by side."""
    joint = joint or choices.n == choices.width or (log_prior is not None and log_prior.shape[1] == choices.n)
    logits = th.where(
        choices.joint_masks(masks) if joint else masks, 0.0 if log_prior is None else log_prior, -math.inf
    )
    return logits.log_softmax(-1) if joint else logits
