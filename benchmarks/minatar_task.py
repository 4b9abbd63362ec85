"""MinAtar for the zoo: pass ``--gym-packages benchmarks.minatar_task`` to register its games."""

import torch as th
from gymnasium import spaces
from minatar.gym import register_envs
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

register_envs()


class MinAtarCNN(BaseFeaturesExtractor):
    """MinAtar's standard network: 16 filters of 3×3, then one fully connected layer.

    :param observation_space: boolean grids of shape (height, width, channels)
    :param features_dim: the width of the fully connected layer
    """

    def __init__(self, observation_space: spaces.Box, features_dim: int = 128) -> None:
        super().__init__(observation_space, features_dim)
        height, width, channels = observation_space.shape
        self.layers = nn.Sequential(
            nn.Conv2d(channels, 16, kernel_size=3),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(16 * (height - 2) * (width - 2), features_dim),
            nn.ReLU(),
        )

    def forward(self, observations: th.Tensor) -> th.Tensor:
        return self.layers(observations.permute(0, 3, 1, 2))
