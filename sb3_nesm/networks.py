"""The building blocks of EVAL's networks."""

import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space, preprocess_obs
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, CombinedExtractor, FlattenExtractor
from torch import nn
from torch.nn import functional as F

from sb3_nesm.observations import space_parts

# No observation seen so far is normalised to more than this, however rare it is.
MAX_NORMALIZED = 20.0
CACHED_ROWS = 512


class Quick(nn.Module):
    """A module whose submodules are plain attributes too. torch's own look-up is a tenth of the cost of acting."""

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if isinstance(value, nn.Module):
            self.__dict__[name] = value


class MLP(nn.Module):
    """
    A perceptron whose output starts at zero.

    At this size each call costs more than its arithmetic. So it uses torch's functions and not modules, and with
    ``layer_norm`` only the first layer has a bias and only the last hidden layer is normalised, which learns as well.

    :param sizes: The widths of the input, the hidden layers and the output
    :param activation_fn: The hidden layers' activation
    :param layer_norm: Whether to normalise the last hidden layer before its activation
    :param lookup: Whether the input is the index of a one-hot vector, rather than the vector
    """

    def __init__(self, sizes: Sequence[int], activation_fn: type[nn.Module], layer_norm: bool, lookup: bool = False):
        super().__init__()
        self.homogeneous = activation_fn is nn.ReLU
        #: A gain and a shift that change nothing. Without them torch's layer norm is not vectorised.
        self.identity = th.ones(sizes[-2]), th.zeros(sizes[-2])
        #: Each layer's product, weight, bias, shape to normalise over, and activation.
        self.layers: list[tuple[Any, ...]] = []
        for i, (n_in, n_out) in enumerate(pairwise(sizes)):
            to_go = len(sizes) - 2 - i
            bound = 1 / math.sqrt(n_in) if to_go else 0.0
            # A narrow output multiplies fastest from a transposed weight, and the other layers from a plain one.
            product = _look_up if lookup and i == 0 else _affine if to_go else F.linear
            weight = nn.Parameter(
                th.empty((n_out, n_in) if product is F.linear else (n_in, n_out)).uniform_(-bound, bound)
            )
            bias = nn.Parameter(th.empty(n_out).uniform_(-bound, bound)) if i == 0 or not layer_norm else None
            activation = (th.relu_ if activation_fn is nn.ReLU else activation_fn()) if to_go else None
            for name, part in (("weight", weight), ("bias", bias), ("activation", activation)):
                if isinstance(part, nn.Parameter | nn.Module):
                    setattr(self, f"{name}{i}", part)
            self.layers.append((product, weight, bias, (n_out,) if layer_norm and to_go == 1 else None, activation))

    def forward(self, x: th.Tensor, frozen: bool = False, ranking: bool = False) -> th.Tensor:
        """
        :param x: A batch of inputs
        :param frozen: Whether to keep gradients from the weights
        :param ranking: Whether only the order of each row's outputs matters
        """
        for product, weight, bias, norm, activation in self.layers:
            x = (
                product(x, weight.detach(), None if bias is None else bias.detach())
                if frozen
                else product(x, weight, bias)
            )
            if norm:  # a ReLU and a last layer without a bias keep their order under any rescaling
                x = (
                    x.sub_(x.mean(1, keepdim=True))
                    if ranking and self.homogeneous
                    else th.layer_norm(x, norm, *self.identity)
                )
            if activation:
                x = activation(x)
        return x

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        self.identity = fn(self.identity[0]), fn(self.identity[1])  # so that it follows ``to``, and is never saved
        return super()._apply(fn, recurse)

    def in_pieces(self, x: th.Tensor) -> th.Tensor:
        """The same for a large batch, in pieces whose activations stay in the processor's cache."""
        return th.cat([self.forward(piece) for piece in x.split(CACHED_ROWS)]) if x.is_cpu else self.forward(x)


def _affine(x: th.Tensor, weight: th.Tensor, bias: th.Tensor | None) -> th.Tensor:
    return x.mm(weight) if bias is None else th.addmm(bias, x, weight)


def _look_up(index: th.Tensor, weight: th.Tensor, bias: th.Tensor) -> th.Tensor:
    return weight.index_select(0, index) + bias


class Normalizer(nn.Module):
    """Running standardisation of each feature, whatever its units. A constant feature becomes zero."""

    moments: th.Tensor
    gain: th.Tensor
    offset: th.Tensor

    def __init__(self, shape: tuple[int, ...]):
        super().__init__()
        self.register_buffer("moments", th.zeros(3, *shape))  # mean, variance, largest deviation
        self.register_buffer("gain", th.ones(shape))
        self.register_buffer("offset", th.zeros(shape))

    def update(self, x: th.Tensor, weight: float) -> None:
        """Move the statistics towards those of a batch."""
        mean, variance, reach = self.moments.numpy(force=True)
        # numpy reduces fastest along the last axis.
        samples = np.ascontiguousarray(x.numpy(force=True).transpose(*range(1, x.ndim), 0), dtype=np.float32)
        first = samples[..., :1]
        batch_mean = first[..., 0] + (samples - first).sum(-1) / len(x)  # exact for a constant feature
        batch_variance = np.square(samples - batch_mean[..., None]).sum(-1) / len(x)
        variance = variance + weight * (batch_variance + (1 - weight) * np.square(batch_mean - mean) - variance)
        mean = batch_mean + (1 - weight) * (mean - batch_mean)
        reach = np.maximum((1 - weight) * reach, np.abs(samples - mean[..., None]).max(-1))
        spread, size = np.maximum(np.sqrt(variance), reach / MAX_NORMALIZED), np.abs(mean)
        gain = 1 / np.where(spread <= 1e-6 * size + 1e-30, np.maximum(size, 1), spread)
        new = [th.from_numpy(np.array(value)) for value in ([mean, variance, reach], gain, -mean * gain)]
        th._foreach_copy_([self.moments, self.gain, self.offset], new)

    def forward(self, x: th.Tensor) -> th.Tensor:
        return th.addcmul(self._buffers["offset"], x.float(), self._buffers["gain"])  # type: ignore[arg-type]


class Encoder(nn.Module):
    """
    Turns observations into features in two stages, so that a gradient step runs only the one with weights.

    :param space: The observation space
    :param extractor: An SB3 features extractor
    :param normalize_images: Whether to divide images by 255
    :param normalize: Whether to standardise Box observations other than images.
        ``None`` does so for SB3's own extractors, and leaves a custom one its raw input.
    :param allow_lookup: Whether a Discrete observation may stay an index
    """

    def __init__(
        self,
        space: spaces.Space,
        extractor: BaseFeaturesExtractor,
        normalize_images: bool,
        normalize: bool | None,
        allow_lookup: bool,
    ):
        super().__init__()
        self.space, self.extractor, self.normalize_images = space, extractor, normalize_images
        self.features_dim = extractor.features_dim
        stock = type(extractor) in (FlattenExtractor, CombinedExtractor)
        parts = space_parts(space)
        #: Whether ``prepare`` does all the work.
        self.weightless = stock and not any(map(is_image_space, parts.values()))
        self.lookup = allow_lookup and stock and isinstance(space, spaces.Discrete)
        self.vector = self.weightless and isinstance(space, spaces.Box) and len(space.shape) == 1
        self.normalizers = {
            key: Normalizer(part.shape)
            for key, part in parts.items()
            if (stock if normalize is None else normalize) and isinstance(part, spaces.Box) and not is_image_space(part)
        }
        self.statistics = nn.ModuleList(self.normalizers.values())
        self.starts = {
            key: np.asarray(part.start).tolist()
            for key, part in parts.items()
            if isinstance(part, spaces.Discrete | spaces.MultiDiscrete) and np.any(part.start)
        }

    def observe(self, obs: Any, weight: float) -> None:
        """Update the normalisers from a batch."""
        for key, normalizer in self.normalizers.items():
            normalizer.update(obs if key is None else obs[key], weight)

    def squared_distance(self, obs: Any) -> th.Tensor:
        """The mean square of the standardised features of each observation."""
        parts = [norm.forward(obs if key is None else obs[key]) for key, norm in self.normalizers.items()]
        return th.cat([part.reshape(len(part), -1) for part in parts], dim=1).square().mean(1)

    def prepare(self, obs: Any) -> Any:
        """The stage without weights."""
        if self.vector:
            return self.normalizers[None].forward(obs) if self.normalizers else obs.float()
        if isinstance(obs, dict):
            obs = {key: self._standardize(key, x) for key, x in obs.items()}
        else:
            obs = self._standardize(None, obs)
        if self.lookup:
            return obs.long().reshape(-1)
        return self._extract(obs) if self.weightless else obs

    def forward(self, prepared: Any) -> th.Tensor:
        """The stage with weights."""
        return prepared if self.weightless else self._extract(prepared)

    def _standardize(self, key: str | None, x: th.Tensor) -> th.Tensor:
        if key in self.normalizers:
            return self.normalizers[key].forward(x)
        return x - x.new_tensor(self.starts[key]) if key in self.starts else x

    def _extract(self, obs: Any) -> th.Tensor:
        return self.extractor(preprocess_obs(obs, self.space, self.normalize_images))


@th.no_grad()
def move_towards(slow: list[th.Tensor], fast: list[th.Tensor], weight: float) -> None:
    """Move one network's tensors a share of the way to another's."""
    if weight == 1:
        th._foreach_copy_(slow, fast)
    else:
        th._foreach_lerp_(slow, fast, weight)
