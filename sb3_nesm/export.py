"""Exporting a trained policy to ONNX."""

import copy
from pathlib import Path
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.vec_env import VecNormalize
from torch import nn

from sb3_nesm.algorithm import EVAL
from sb3_nesm.evaluation import training_normalizer
from sb3_nesm.files import atomic_write
from sb3_nesm.observations import space_parts
from sb3_nesm.policies import EVALPolicy
from sb3_nesm.priors import FunctionSource, mask_prior


class DeterministicActor(nn.Module):
    """
    ``predict(deterministic=True)`` as a module, from the environment's own observations to its own actions.

    :param policy: The policy
    :param normalizer: The ``VecNormalize`` that it was trained under, if any
    :param env_space: The environment's observation space, whose images may have their channels last
    """

    def __init__(self, policy: EVALPolicy, normalizer: VecNormalize | None, env_space: spaces.Space):
        super().__init__()
        self.head, self.prior = copy.deepcopy(policy.averaged).cpu(), copy.deepcopy(policy.prior)
        self.joint, self.sharpness = policy.joint, policy.estimates.sharpness
        self.action_space: Any = policy.action_space
        own, theirs = space_parts(policy.observation_space), space_parts(env_space)
        self.keys = list(own)
        self.transposed = [key for key in own if own[key].shape != theirs[key].shape]
        self.statistics: dict[Any, tuple[th.Tensor, th.Tensor]] = {}
        if normalizer is not None and normalizer.norm_obs:
            self.clip = normalizer.clip_obs
            for key, rms in (
                normalizer.obs_rms if isinstance(normalizer.obs_rms, dict) else {None: normalizer.obs_rms}
            ).items():
                self.statistics[key] = th.tensor(rms.mean), th.tensor(np.sqrt(rms.var + normalizer.epsilon))

    def forward(self, *inputs: th.Tensor) -> th.Tensor:
        """The inputs are the observations, key by key for a Dict, and then any action masks."""
        parts = dict(zip(self.keys, inputs, strict=False))
        for key, (mean, std) in self.statistics.items():
            parts[key] = ((parts[key] - mean) / std).clamp(-self.clip, self.clip).float()
        for key in self.transposed:
            parts[key] = parts[key].permute(0, 3, 1, 2)
        obs = parts.get(None, parts)
        base = None if self.prior is None else self.prior.forward(obs)
        if self.joint is not None and len(inputs) > len(self.keys):
            base = mask_prior(base, self.joint.joint_masks(inputs[-1]))
        actions = self.head.act(obs, base, self.sharpness, deterministic=True)
        if self.joint is not None:
            return th.tensor(self.joint.table.astype(np.int64))[actions]
        low, high = th.tensor(self.action_space.low), th.tensor(self.action_space.high)
        return low + 0.5 * (actions.reshape(-1, *low.shape) + 1) * (high - low)


def export_onnx(model: EVAL, path: str | Path, action_masks: bool = False) -> None:
    """
    Write the deterministic policy, with its normalisation, any ``VecNormalize`` and its prior, as one ONNX file.

    The input is ``observation``, or one for each key of a Dict, with a leading batch axis. The output is ``action``.

    :param model: The model
    :param path: The file to write
    :param action_masks: Whether to add a boolean input, ``action_masks``
    """
    policy = model.policy
    if any(isinstance(module, FunctionSource) for module in policy.modules()):
        raise ValueError("A prior that is a Python function cannot be exported: write it as a torch module.")
    space = policy.observation_space if model.env_observation_space is None else model.env_observation_space
    actor = DeterministicActor(policy, training_normalizer(model), space).cpu().eval()
    names = ["observation" if key is None else key for key in actor.keys]
    inputs = [th.tensor(np.stack([part.sample(), part.sample()])) for part in space_parts(space).values()]
    if action_masks:
        if policy.joint is None:
            raise ValueError("Action masks need discrete actions, and these are a Box.")
        names.append("action_masks")
        inputs.append(th.ones(2, sum(policy.joint.sizes), dtype=th.bool))
    batch_axes = (tuple({0: th.export.Dim.DYNAMIC} for _ in inputs),)
    program: Any = th.onnx.export(
        actor, tuple(inputs), input_names=names, output_names=["action"], dynamic_shapes=batch_axes, verbose=False
    )
    with atomic_write(path) as file:
        file.write(program.model_proto.SerializeToString())
