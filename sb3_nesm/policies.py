"""EVAL's policy: the eigenvector network, its copies, and the softmax over u·π0."""

import math
from pathlib import Path
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.preprocessing import get_action_dim
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, CombinedExtractor, FlattenExtractor, NatureCNN
from stable_baselines3.common.type_aliases import Schedule
from torch import nn

from sb3_nesm.actions import JointActions
from sb3_nesm.equations import log_posterior
from sb3_nesm.estimates import Estimates
from sb3_nesm.files import atomic_write
from sb3_nesm.guards import check_finite
from sb3_nesm.heads.box import BoxHead
from sb3_nesm.heads.discrete import DiscreteHead
from sb3_nesm.networks import Encoder, Quick
from sb3_nesm.observations import batch_length, map_obs, space_parts
from sb3_nesm.packing import pack_module, pack_optimizer
from sb3_nesm.priors import Prior, Source, mask_prior


def default_arch(n_numbers: int, discrete: bool, convolutional: bool) -> list[int] | dict[str, list[int]]:
    """The hidden widths for an observation of so many numbers: more inputs need more units."""
    if not discrete:
        return {"pi": [64, 64], "qf": [128, 128]}
    return [] if convolutional else [64 if n_numbers < 8 else 128] * 2


class EVALPolicy(BasePolicy, Quick):
    """
    Holds four copies of one network: ``online`` is trained and explores, ``lagged`` gives the targets,
    ``averaged`` answers ``predict``, and ``swapped`` is PPI's prior.

    :param observation_space: Observation space
    :param action_space: Action space
    :param lr_schedule: Learning rate schedule
    :param net_arch: The hidden widths. For Box actions it may be ``dict(pi=[...], qf=[...])``.
    :param activation_fn: The hidden layers' activation
    :param features_extractor_class: The features extractor. Each subclass has its own default.
    :param features_extractor_kwargs: Its arguments
    :param normalize_images: Whether to divide images by 255
    :param optimizer_class: The optimiser
    :param optimizer_kwargs: Its arguments, other than the learning rate
    :param layer_norm: Whether to normalise the hidden layers
    :param dueling: Whether discrete actions share an output that follows V
    :param normalize_observations: Whether to standardise Box observations.
        By default that is done unless the features extractor is a custom one.
    :param n_critics: The number of critics, for Box actions
    :param prior: The user's prior, which ``EVAL`` passes on
    :param prior_smoothing: Its smoothing, which ``EVAL`` passes on
    """

    default_extractor: type[BaseFeaturesExtractor] = FlattenExtractor

    def __init__(
        self,
        observation_space: spaces.Space,
        action_space: spaces.Space,
        lr_schedule: Schedule,
        net_arch: list[int] | dict[str, list[int]] | None = None,
        activation_fn: type[nn.Module] = nn.ReLU,
        features_extractor_class: type[BaseFeaturesExtractor] | None = None,
        features_extractor_kwargs: dict[str, Any] | None = None,
        normalize_images: bool = True,
        optimizer_class: type[th.optim.Optimizer] = th.optim.Adam,
        optimizer_kwargs: dict[str, Any] | None = None,
        layer_norm: bool = True,
        dueling: bool = True,
        normalize_observations: bool | None = None,
        n_critics: int = 1,
        prior: Source | None = None,
        prior_smoothing: float | None = None,
    ):
        self._arguments = {name: value for name, value in locals().items() if name not in ("self", "__class__")}
        self._arguments["lr_schedule"] = self._dummy_schedule
        super().__init__(
            observation_space,
            action_space,
            features_extractor_class or self.default_extractor,
            dict(features_extractor_kwargs or {}),
            normalize_images=normalize_images,
            optimizer_class=optimizer_class,
            optimizer_kwargs=optimizer_kwargs,
            squash_output=isinstance(action_space, spaces.Box),
        )
        self.joint = None if self.squash_output else JointActions(action_space)
        n_numbers = sum(math.prod(part.shape) for part in space_parts(observation_space).values())
        if net_arch is None:
            net_arch = default_arch(n_numbers, bool(self.joint), self.features_extractor_class is NatureCNN)
        arch = net_arch if isinstance(net_arch, dict) else {"pi": net_arch, "qf": net_arch}

        def build(extractor: BaseFeaturesExtractor | None = None) -> Any:
            extractor = self.make_features_extractor() if extractor is None else extractor
            encoder = Encoder(observation_space, extractor, normalize_images, normalize_observations, bool(self.joint))
            if self.joint:
                return DiscreteHead(encoder, self.joint.n, arch["qf"], activation_fn, layer_norm, dueling)
            action_dim = get_action_dim(action_space)
            return BoxHead(encoder, action_dim, arch["pi"], arch["qf"], activation_fn, layer_norm, n_critics)

        self.online = build()
        encoder = self.online.encoder
        shared = encoder.extractor if encoder.weightless else None
        self.lagged, self.averaged, self.swapped = (build(shared).freeze_as(self.online) for _ in range(3))
        if encoder.normalizers:
            pack_module(encoder.statistics)
        self.prior = None if prior is None else Prior(prior, prior_smoothing)
        self.estimates = Estimates()
        self._vector_shape = observation_space.shape if encoder.vector else None
        #: Roughly how many numbers a replayed step takes on its way through a network.
        self.numbers_per_step = n_numbers + (0 if encoder.lookup else int(encoder.features_dim))
        self.numbers_per_step += 4 * self.joint.n if self.joint else 0
        self._first_weight = [next(self.online.parameters())]
        fused = {"fused": True} if optimizer_class is th.optim.Adam and "foreach" not in self.optimizer_kwargs else {}
        self.optimizer = optimizer_class(
            [parameter for parameter in self.online.parameters() if parameter.requires_grad],
            **{"lr": lr_schedule(1), **fused, **self.optimizer_kwargs},
        )
        pack_optimizer(self.optimizer)
        self.eval()

    @property
    def device(self) -> th.device:
        """Where the weights are, without SB3's walk through the modules."""
        return self._first_weight[0].device

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return dict(self._arguments)

    def get_extra_state(self) -> th.Tensor:
        return th.tensor(list(vars(self.estimates).values()), dtype=th.float64)

    def set_extra_state(self, state: th.Tensor) -> None:
        self.estimates = Estimates(*state.tolist())

    def save(self, path: str | Path) -> None:
        """Save the policy alone. A failure leaves any previous file as it was."""
        with atomic_write(path) as file:
            super().save(file)  # type: ignore[arg-type]

    def set_training_mode(self, mode: bool) -> None:
        """Only the online network ever trains: batch norm and dropout stay off in its copies and in the prior."""
        if self.online.training != mode:
            self.online.train(mode)

    def base(self, obs: Any, masks: np.ndarray | None = None, where: str | None = None) -> Any:
        """
        The part of π0 that PPI leaves alone: the user's prior times the masks, or ``None`` where that is uniform.

        :param obs: A batch of observations, as tensors
        :param masks: Their checked masks
        :param where: If given, check the result, and use this to complete an error's sentence
        """
        log_prior = None if self.prior is None else self.prior.forward(obs, where)
        if masks is None or self.joint is None:
            return log_prior
        log_base = mask_prior(log_prior, th.as_tensor(self.joint.joint_masks(masks), device=self.device))
        if where and log_prior is not None and log_base.isnan().any():
            raise ValueError(f"The action mask allows only actions that the prior forbids {where}.")
        return log_base

    def probabilities(self, obs: Any, masks: np.ndarray | None = None, where: str | None = None) -> th.Tensor:
        """π(a|s). The arguments are those of ``base``."""
        if self.joint is None:
            raise ValueError("Box actions have a density and no probabilities: sample them with predict().")
        head, base = self.averaged, self.base(obs, masks, where)
        return log_posterior(head.preferences(obs), head.log_base(base), self.estimates.sharpness).exp()

    @th.no_grad()
    def log_u(self, obs: Any, action: Any = None, masks: np.ndarray | None = None) -> th.Tensor:
        """βQ for a batch of observations as tensors, and the environment's actions if given."""
        actions = None
        if action is not None:
            action = np.asarray(action).reshape(-1, *self.action_space.shape or ())
            coded = self.joint.index(action) if self.joint else self.scale_action(action).reshape(len(action), -1)
            actions = th.as_tensor(coded, dtype=None if self.joint else th.float32, device=self.device)
        if not self.estimates.swaps:
            return self.averaged.log_u(obs, actions, None, None, self.estimates)
        # Only the online network was trained against the very prior that is subtracted.
        return self.online.log_u(obs, actions, self.base(obs, masks), self.swapped, self.estimates)

    def forward(self, obs: Any, deterministic: bool = True) -> th.Tensor:
        """Joint action numbers, or Box actions scaled to [−1, 1], for a batch of observations as tensors."""
        return self.averaged.act(obs, self.base(obs), self.estimates.sharpness, deterministic)

    def _predict(self, observation: Any, deterministic: bool = False) -> th.Tensor:
        actions = self.forward(observation, deterministic)
        return actions if self.joint is None else th.as_tensor(self.joint.table, device=actions.device)[actions]

    def read(self, observation: Any, action_masks: Any = None) -> tuple[Any, np.ndarray | None, bool]:
        """A user's observation as a batch of tensors, its checked masks, and whether it was a batch already."""
        obs: Any
        if type(observation) is np.ndarray and observation.shape == self._vector_shape:
            obs, batched = th.from_numpy(observation[None].copy()).to(self.device), False
        elif isinstance(observation, tuple) and len(observation) == 2 and isinstance(observation[1], dict):
            raise ValueError("Pass the observation alone, not the (observation, info) pair that reset() returns.")
        else:
            obs, batched = self.obs_to_tensor(observation)
        check_finite(map_obs(np.asarray, observation), "observation", "in this call")
        if action_masks is None:
            return obs, None, batched
        if self.joint is None:
            raise ValueError("Action masks need discrete actions, and these are a Box.")
        return obs, self.joint.check_masks(action_masks, batch_length(obs), "for this observation"), batched

    def predict(
        self,
        observation: np.ndarray | dict[str, np.ndarray],
        state: tuple[np.ndarray, ...] | None = None,
        episode_start: np.ndarray | None = None,
        deterministic: bool = False,
        action_masks: np.ndarray | None = None,
    ) -> tuple[np.ndarray, tuple[np.ndarray, ...] | None]:
        """
        :param observation: One observation, or a batch
        :param state: Returned as it is
        :param episode_start: Unused
        :param deterministic: Whether to take the likeliest action, rather than a sample
        :param action_masks: The allowed actions, in sb3-contrib's layout
        :return: The environment's actions, and ``state``
        """
        obs, masks, batched = self.read(observation, action_masks)
        base = self.base(obs, masks, "for this observation")
        actions = self.to_env(self.averaged.act(obs, base, self.estimates.sharpness, deterministic).numpy(force=True))
        return (actions if batched else actions[0, ...]), state

    def to_env(self, actions: np.ndarray) -> np.ndarray:
        """A head's actions as the environment takes them."""
        if self.joint is not None:
            return self.joint.table[actions]
        space: Any = self.action_space
        return self.unscale_action(actions.reshape(-1, *space.shape)).clip(space.low, space.high).astype(space.dtype)


class CnnPolicy(EVALPolicy):
    """The policy for images."""

    default_extractor = NatureCNN


class MultiInputPolicy(EVALPolicy):
    """The policy for Dict observations."""

    default_extractor = CombinedExtractor


MlpPolicy = EVALPolicy
