"""EVAL's policy: the eigenvector network, its copies, and the softmax over u·π0."""

import copy
from pathlib import Path
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.policies import BasePolicy
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, CombinedExtractor, FlattenExtractor, NatureCNN
from stable_baselines3.common.type_aliases import Schedule
from stable_baselines3.common.utils import get_device
from torch import nn

from sb3_nesm.common import migrations
from sb3_nesm.common.actions import FACTORED_HEADS, Choices, Scaling, choose_head
from sb3_nesm.common.checks import check_finite
from sb3_nesm.common.files import atomic_write
from sb3_nesm.common.saving import MODEL_FORMAT, check_version
from sb3_nesm.common.spaces import batch_length, plain_space, read_observation, space_parts, to_tensor
from sb3_nesm.eval.schedules import sizes
from sb3_nesm.eval.state import State
from sb3_nesm.networks import state_dicts
from sb3_nesm.networks.box import BoxHead
from sb3_nesm.networks.encoder import Encoder
from sb3_nesm.networks.factored import FactoredHead
from sb3_nesm.networks.head import Temperatures
from sb3_nesm.networks.joint import JointHead
from sb3_nesm.networks.layers import Quick
from sb3_nesm.networks.priors import Description, Prior, mask_prior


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
    :param dueling: Whether joint actions share an output that follows V
    :param normalize_observations: Whether to standardise Box observations.
        By default that is done unless the features extractor is a custom one.
    :param n_critics: The number of critics, for Box actions
    :param residual: Whether those have skips, a LayerNorm in each layer and fixed norms. It needs ``layer_norm``.
    :param head: "joint", "factored", "independent" or "gaussian". "auto" goes by the action space.
    :param prior: The user's prior, which ``EVAL`` passes on
    :param prior_smoothing: Its smoothing, which ``EVAL`` passes on
    :param local: Whether the dimensions of a factored head share a network for their own parts of the observation
    :param local_norm: Whether that network is normalised, if ``layer_norm`` is on
    :param grid_counts: Whether a grid of flags is also seen as counts by row, by column and in nearby pairs
    :param pool_sparse: Whether, for Box actions, observed numbers that are mostly zero share one standard deviation
    """

    default_extractor: type[BaseFeaturesExtractor] = FlattenExtractor
    prior: Prior | None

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
        n_critics: int = 2,
        residual: bool = True,
        head: str = "auto",
        prior: Description | None = None,
        prior_smoothing: float | None = None,
        local: bool = True,
        local_norm: bool = True,
        grid_counts: bool = True,
        pool_sparse: bool = True,
    ):
        self._arguments = {name: value for name, value in locals().items() if name not in ("self", "__class__")}
        del self._arguments["lr_schedule"]
        head = choose_head(head, action_space)
        super().__init__(
            observation_space,
            action_space,
            features_extractor_class or self.default_extractor,
            dict(features_extractor_kwargs or {}),
            normalize_images=normalize_images,
            optimizer_class=optimizer_class,
            optimizer_kwargs=optimizer_kwargs,
            squash_output=head == "gaussian",
        )
        if net_arch is None:
            net_arch = sizes(observation_space, action_space, head).net_arch
            if self.features_extractor_class is NatureCNN and head == "joint":
                net_arch = []
        #: What the defaults came to. It is saved, so that a file opens whatever the defaults are by then.
        self.architecture = {"head": head, "net_arch": net_arch, "n_critics": n_critics, "residual": residual}
        self.architecture |= {"grid_counts": grid_counts, "pool_sparse": pool_sparse}
        if head in FACTORED_HEADS:
            self.architecture |= {"local": local, "local_norm": local_norm}
        self._arguments |= self.architecture
        coding: Any = Scaling if self.squash_output else Choices
        self.actions = coding(action_space)
        self.choices: Choices | None = None if self.squash_output else self.actions
        #: Whether there is an output for each joint action.
        self.lists_actions = head == "joint"

        extractor = self.make_features_extractor()
        inputs = normalize_observations, bool(self.choices), grid_counts, pool_sparse and self.squash_output
        encoder = Encoder(observation_space, extractor, normalize_images, *inputs)
        arch = net_arch if isinstance(net_arch, dict) else {"pi": net_arch, "qf": net_arch}
        self.online: Any
        if head == "gaussian":
            critics = layer_norm, n_critics, residual and layer_norm
            self.online = BoxHead(encoder, self.actions, arch["pi"], arch["qf"], activation_fn, *critics)
        elif head == "joint":
            self.online = JointHead(encoder, self.actions, arch["qf"], activation_fn, layer_norm, dueling)
        else:
            parts = layer_norm, head == "factored", local, local_norm and layer_norm
            self.online = FactoredHead(encoder, self.actions, arch["qf"], activation_fn, *parts)
        self.lagged, self.averaged, self.swapped = self._copies()

        self.state = State()
        # Not a submodule: its weights are saved with its description, and never train.
        vars(self)["prior"] = prior and Prior(prior, observation_space, self.actions, prior_smoothing, head == "joint")
        self._vector_shape = observation_space.shape if encoder.vector else None
        self._first_weight, self._prior_device = [next(self.online.parameters())], th.device("cpu")
        fused = {"fused": True} if optimizer_class is th.optim.Adam and "foreach" not in self.optimizer_kwargs else {}
        self.optimizer = optimizer_class(
            [parameter for parameter in self.online.parameters() if parameter.requires_grad],
            **{"lr": lr_schedule(1), **fused, **self.optimizer_kwargs},
        )

    def _copies(self) -> list[Any]:
        """Three frozen copies of the online network, made once a pass has let lazy layers build themselves."""
        encoder = self.eval().online.encoder
        shared = [self.actions, encoder.space]
        if encoder.weightless:
            shared.append(encoder.extractor)
        else:
            parts = {
                key: np.stack([copy.deepcopy(part).sample()] * 2) for key, part in space_parts(encoder.space).items()
            }
            with th.no_grad():
                self.online.features(to_tensor(parts.get(None, parts), th.device("cpu")))
        copies = [copy.deepcopy(self.online, {id(x): x for x in shared}).requires_grad_(False) for _ in range(3)]
        for module in copies[1].modules():  # what users read is in single precision
            if hasattr(module, "half_precision"):
                module.half_precision = False
        return copies

    def make_features_extractor(self) -> BaseFeaturesExtractor:
        return self.features_extractor_class(plain_space(self.observation_space), **self.features_extractor_kwargs)

    @property
    def device(self) -> th.device:
        """Where the weights are, without SB3's walk through the modules."""
        return self._first_weight[0].device

    @property
    def temperatures(self) -> Temperatures:
        """What a pass reads of the state."""
        return Temperatures(self.state.temperature.sharpness, self.state.ppi.sharpness, self.state.ppi.floor)

    def train(self, mode: bool = True) -> EVALPolicy:
        """Only the online network ever trains: batch norm and dropout stay off in its copies and in the prior."""
        if not mode:
            return super().train(False)
        self.training = self.online.train().training
        return self

    def set_training_mode(self, mode: bool) -> None:
        if self.online.training != mode:
            self.training = self.online.train(mode).training

    def base(self, obs: Any, masks: np.ndarray | None = None, where: str | None = None) -> Any:
        """
        The part of π0 that PPI leaves alone: the user's prior times the masks, or ``None`` where that is uniform.

        :param obs: A batch of observations, as tensors
        :param masks: Their checked masks
        :param where: If given, check the result, and use this to complete an error's sentence
        """
        prior = self.prior
        if prior is not None and self._prior_device != self.device:
            self._prior_device = self.device
            prior.to(self.device)
        log_prior = None if prior is None else prior.forward(obs, where)
        if masks is None or self.choices is None:
            return log_prior
        log_base = mask_prior(log_prior, th.as_tensor(masks, device=self.device), self.choices, self.lists_actions)
        if where and log_prior is not None:
            allowed, joint = log_base.isfinite().numpy(force=True), log_base.shape[1] == self.choices.n
            if not (allowed.any(1) if joint else self.choices.each_allows(allowed)).all():
                raise ValueError(f"The action mask allows only actions that the prior forbids {where}.")
        return log_base

    def probabilities(self, obs: Any, masks: np.ndarray | None = None, where: str | None = None) -> th.Tensor:
        """π(a|s) for each joint action. The arguments are those of ``base``."""
        if self.choices is None:
            raise ValueError("Box actions have a density and no probabilities: sample them with predict().")
        return self.averaged.log_policy(obs, self.base(obs, masks, where), self.state.temperature.sharpness).exp()

    @th.no_grad()
    def log_u(self, obs: Any, action: Any = None, masks: np.ndarray | None = None) -> th.Tensor:
        """βQ for a batch of observations as tensors, and the environment's actions if given."""
        actions = None if action is None else self._read_actions(np.asarray(action), batch_length(obs))
        if not self.state.ppi.swaps:
            base = self.base(obs, masks) if isinstance(self.online, FactoredHead) else None
            return self.averaged.log_u(obs, actions, base, None, self.temperatures)
        # Only the online network was trained against the very prior that is subtracted.
        self.set_training_mode(False)
        return self.online.log_u(obs, actions, self.base(obs, masks), self.swapped, self.temperatures)

    def _read_actions(self, actions: np.ndarray, n: int) -> th.Tensor:
        size = int(np.prod(self.action_space.shape or ()))
        if actions.size != n * size or (self.choices and not self.choices.contains(actions).all()):
            raise ValueError(f"Expected {n} action(s) of {self.action_space}, one for each observation: {actions}.")
        coded = self.online.encode(actions if self.choices else self.actions.scaled(actions))
        return th.as_tensor(coded, device=self.device)

    def forward(self, obs: Any, deterministic: bool = True) -> th.Tensor:
        """The head's actions for a batch of observations as tensors: numbers, rows of choices, or a scaled Box."""
        return self.averaged.act(obs, self.base(obs), self.state.temperature.sharpness, deterministic)

    def _predict(self, observation: Any, deterministic: bool = False) -> th.Tensor:
        actions = self.forward(observation, deterministic)
        if self.choices is None:
            return actions
        parts = th.tensor(self.choices.listing, device=actions.device)[actions] if self.lists_actions else actions
        return (parts + th.tensor(self.choices.start, device=parts.device)).reshape(-1, *self.choices.space.shape)

    def read(self, observation: Any, action_masks: Any = None) -> tuple[Any, np.ndarray | None, bool]:
        """A user's observation as a batch of tensors, its checked masks, and whether it was a batch already."""
        obs: Any
        if type(observation) is np.ndarray and observation.shape == self._vector_shape:
            obs, batched = observation[None].copy(), False
        elif isinstance(observation, tuple) and len(observation) == 2 and isinstance(observation[1], dict):
            raise ValueError(
                "Pass the observation alone, not the (observation, info) pair that reset() returns. "
                "You are probably mixing Gym API with SB3 VecEnv API."
            )
        else:
            obs, batched = read_observation(self.observation_space, observation)
        check_finite(obs, "observation", "in this call")
        if action_masks is not None:
            if self.choices is None:
                raise ValueError("Action masks need discrete actions, and these are a Box.")
            action_masks = self.choices.check_masks(action_masks, batch_length(obs), "for this observation")
        return to_tensor(obs, self.device), action_masks, batched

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
        base, head = self.base(obs, masks, "for this observation"), self.averaged
        actions = head.to_env(head.act(obs, base, self.state.temperature.sharpness, deterministic).numpy(force=True))
        return (actions if batched else actions[0, ...]), state

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """The four copies' weights, and each scalar of ``state`` by name."""
        return state_dicts.with_scalars(self, super().state_dict(*args, **kwargs), kwargs.get("prefix", ""))

    def load_state_dict(self, state_dict: Any, strict: bool = True, assign: bool = False) -> Any:
        """As in torch. Where the online weights alone were edited, the copies take them on, and so does ``predict``."""
        return state_dicts.load(self, migrations.weights(self, state_dict), super().load_state_dict, strict, assign)

    def _get_constructor_parameters(self) -> dict[str, Any]:
        return {**self._arguments, "lr_schedule": self._dummy_schedule}

    def save(self, path: str | Path) -> None:
        """Save the policy alone. A failure leaves any previous file as it was."""
        with atomic_write(path) as file:
            super().save(file)

    @classmethod
    def load(cls, path: str | Path, device: th.device | str = "auto") -> Any:
        """Load what ``save`` wrote, in this release or an earlier one."""
        saved = th.load(path, map_location="cpu", weights_only=False, pickle_module=migrations)
        policy = cls(**migrations.policy_arguments(saved["data"], saved["state_dict"]))
        policy.load_state_dict(saved["state_dict"])
        return policy.to(get_device(device))

    def __getstate__(self) -> dict[str, Any]:
        """A pickle, such as that of a prior, holds settings and weights, and names none of our internals."""
        weights, optimizer = self.state_dict(), self.optimizer.state_dict()
        return {"format": MODEL_FORMAT, "arguments": self._arguments, "weights": weights, "optimizer": optimizer}

    def __setstate__(self, saved: dict[str, Any]) -> None:
        saved = migrations.pickled_policy(saved)
        check_version("A pickled policy", saved["format"], MODEL_FORMAT)
        with th.random.fork_rng(devices=[]):
            type(self).__init__(self, **{**saved["arguments"], "lr_schedule": self._dummy_schedule})
        self.load_state_dict(saved["weights"])
        self.to(next(x for name, x in saved["weights"].items() if name.startswith("online.")).device)
        if saved["optimizer"]:
            self.optimizer.load_state_dict(saved["optimizer"])

    def __deepcopy__(self, memo: dict[int, Any]) -> EVALPolicy:
        twin = memo[id(self)] = type(self).__new__(type(self))
        vars(twin).update(copy.deepcopy(vars(self), memo))
        return twin


class CnnPolicy(EVALPolicy):
    """The policy for images."""

    default_extractor = NatureCNN


class MultiInputPolicy(EVALPolicy):
    """The policy for Dict observations."""

    default_extractor = CombinedExtractor


MlpPolicy = EVALPolicy
