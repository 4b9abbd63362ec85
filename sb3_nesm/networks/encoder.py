"""From observations to features."""

from typing import Any

import numpy as np
import torch as th
from gymnasium import spaces
from stable_baselines3.common.preprocessing import is_image_space, preprocess_obs
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, CombinedExtractor, FlattenExtractor, NatureCNN
from torch import nn

from sb3_nesm.common.spaces import is_grid, plain_space, shaped_as, space_parts
from sb3_nesm.networks.layers import has_bfloat16
from sb3_nesm.networks.normalizers import GridNormalizer, Normalizer, SparseNormalizer

# Smaller batches of images gain nothing from bfloat16.
HALF_PRECISION_ROWS = 16


def is_weightless(space: spaces.Space, extractor_class: type) -> bool:
    """Whether an extractor only flattens these observations."""
    stock = extractor_class in (FlattenExtractor, CombinedExtractor)
    return stock and not any(map(is_image_space, space_parts(space).values()))


class Encoder(nn.Module):
    """
    Turns observations into features in two stages, so that a gradient step runs only the one with weights.

    :param space: The observation space
    :param extractor: An SB3 features extractor, for ``plain_space(space)``
    :param normalize_images: Whether to divide images by 255
    :param normalize: Whether to standardise Box observations other than images.
        ``None`` does so for SB3's own extractors, and leaves a custom one its raw input.
    :param allow_lookup: Whether a Discrete observation may stay an index
    :param grids: Whether to add a :class:`GridNormalizer`'s counts to a grid that is only flattened
    :param sparse: Whether inputs that are mostly zero share one standard deviation
    """

    def __init__(
        self,
        space: spaces.Space,
        extractor: BaseFeaturesExtractor,
        normalize_images: bool,
        normalize: bool | None,
        allow_lookup: bool,
        grids: bool,
        sparse: bool,
    ):
        super().__init__()
        self.space = plain_space(space)
        self.reshapes, space = self.space is not space, self.space
        self.extractor, self.normalize_images = extractor, normalize_images
        self.features_dim = int(extractor.features_dim)
        stock, parts = type(extractor) in (FlattenExtractor, CombinedExtractor), space_parts(space)
        #: Whether ``prepare`` does all the work.
        self.weightless = is_weightless(space, type(extractor))
        self.lookup = allow_lookup and stock and isinstance(space, spaces.Discrete)
        self.vector = self.weightless and isinstance(space, spaces.Box) and len(space.shape) == 1 and not self.reshapes
        self.nature_cnn = type(extractor) is NatureCNN
        self.half_precision = self.nature_cnn and has_bfloat16()
        plain = SparseNormalizer if sparse else Normalizer
        self.normalizers = {
            key: (GridNormalizer if grids and stock and is_grid(part) else plain)(part.shape)
            for key, part in parts.items()
            if (stock if normalize is None else normalize) and isinstance(part, spaces.Box) and not is_image_space(part)
        }
        self.features_dim += sum(normalizer.added for normalizer in self.normalizers.values())
        self.statistics = nn.ModuleList(self.normalizers.values())
        self.starts = {
            key: np.asarray(part.start).tolist()
            for key, part in parts.items()
            if isinstance(part, spaces.Discrete | spaces.MultiDiscrete) and np.any(part.start)
        }

    def observe(self, obs: Any, weight: float) -> None:
        """Update the normalisers from a batch of stored observations."""
        for key, normalizer in self.normalizers.items():
            normalizer.update(obs if key is None else obs[key], weight)

    def squared_distance(self, obs: Any) -> th.Tensor:
        """The mean square of the standardised features of each stored observation."""
        parts = [norm.forward(obs if key is None else obs[key]) for key, norm in self.normalizers.items()]
        return th.cat([part.reshape(len(part), -1) for part in parts], dim=1).square().mean(1)

    def prepare(self, obs: Any) -> Any:
        """The stage without weights."""
        if self.vector:
            return self.normalizers[None].forward(obs) if self.normalizers else obs.float()
        if self.reshapes:
            obs = shaped_as(self.space, obs)
        if isinstance(obs, dict):
            obs = {key: self._standardize(key, x) for key, x in obs.items()}
        else:
            obs = self._standardize(None, obs)
        if self.lookup:
            return obs.long().reshape(-1)
        return self._extract(obs) if self.weightless else obs

    def forward(self, prepared: Any) -> th.Tensor:
        """The stage with weights."""
        if self.weightless:
            return prepared
        if not (self.half_precision and prepared.is_cpu and len(prepared) >= HALF_PRECISION_ROWS):
            return self._extract(prepared)
        with th.autocast("cpu", th.bfloat16, cache_enabled=False):
            return self._extract(prepared.contiguous(memory_format=th.channels_last)).float()

    def _standardize(self, key: str | None, x: th.Tensor) -> th.Tensor:
        if key in self.normalizers:
            return self.normalizers[key].forward(x)
        return x.long() - th.tensor(self.starts[key], device=x.device) if key in self.starts else x

    def _extract(self, obs: Any) -> th.Tensor:
        return self.extractor(preprocess_obs(obs, self.space, self.normalize_images))
