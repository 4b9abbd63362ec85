"""Running standardisation of inputs: plain ones, those with many idle entries, and grids of flags."""

import numpy as np
import torch as th
from torch import nn
from torch.nn import functional as F

from sb3_nesm.common.kernels import copy_all
from sb3_nesm.common.moments import merge_moments, moments
from sb3_nesm.common.spaces import grid_layout

# No input seen so far is normalised to more than this, however rare it is.
MAX_NORMALIZED = 20.0
# An input is sparse if it is other than zero in less than the first share of the steps, and not at all from the second.
SPARSE, DENSE = 0.3, 0.6
# Two flags of a grid are a pair if they are at most this many rows and columns apart.
PAIR_REACH = 2


class Normalizer(nn.Module):
    """Running standardisation of each feature, whatever its units. A constant feature becomes zero."""

    moments: th.Tensor
    gain: th.Tensor
    offset: th.Tensor
    #: How many more features it gives than it takes.
    added = 0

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
        mean, variance = merge_moments(mean, variance, *moments(samples), weight)
        reach = np.maximum((1 - weight) * reach, np.abs(samples - mean[..., None]).max(-1))
        spread, size = np.maximum(np.sqrt(variance), reach / MAX_NORMALIZED), np.abs(mean)
        gain = 1 / np.where(spread <= 1e-6 * size + 1e-30, np.maximum(size, 1), spread)
        new = [th.from_numpy(np.array(value)) for value in ([mean, variance, reach], gain, -mean * gain)]
        copy_all([self.moments, self.gain, self.offset], new)

    def forward(self, x: th.Tensor) -> th.Tensor:
        return th.addcmul(self.offset, x.float(), self.gain)


class SparseNormalizer(Normalizer):
    """
    Inputs that are mostly zero share one standard deviation between them, unless they are flags.

    Standardised one by one, a robot's many contact forces would drown its few positions and velocities.
    """

    activity: th.Tensor

    def __init__(self, shape: tuple[int, ...]):
        super().__init__(shape)
        self.register_buffer("activity", th.zeros(2, *shape))  # the shares of steps: not 0, and neither 0 nor 1

    def update(self, x: th.Tensor, weight: float) -> None:
        super().update(x, weight)
        present, graded = self.activity.lerp_(th.stack([x != 0, (x != 0) & (x != 1)]).float().mean(1), weight)
        sparse = ((DENSE - present) / (DENSE - SPARSE)).clamp(0, 1) * (graded > 0)
        shares = present / (sparse * present).sum().maximum(present).clamp(min=1e-30)
        factor = 1 - sparse * (1 - shares)
        self.gain.mul_(factor), self.offset.mul_(factor)


class GridNormalizer(Normalizer):
    """
    A grid's flags as they are, and then some standardised counts of them: by row, by column, and in nearby pairs.

    A pair is two channels and an offset, such as an enemy just left of the player, wherever on the grid that is.
    So what is learned in one place holds in all, as with a convolution, but there are no weights to learn first.

    :param shape: The grid's, with the channels first or last
    """

    def __init__(self, shape: tuple[int, ...]):
        self.channels_first, (rows, columns, channels) = grid_layout(shape)
        n_counts = (rows + columns + (PAIR_REACH + 1) * (2 * PAIR_REACH + 1) * channels) * channels
        super().__init__((n_counts,))
        self.added = n_counts

    def counts(self, x: th.Tensor) -> th.Tensor:
        """For a batch of grids of floats."""
        x, reach = x if self.channels_first else x.permute(0, 3, 1, 2), PAIR_REACH
        width = x.shape[3] + reach
        # With a margin between its rows, the grid is a line, along which an offset is a shift.
        line, length = F.pad(x, (reach, 0, 0, reach + 1)).flatten(2), x.shape[2] * width
        # A pair's other order is the opposite offset, so downward shifts are enough.
        down = line[..., reach:].unfold(2, length, width)[:, :, : reach + 1].flatten(1, 2)
        across = line[..., : length + 2 * reach].unfold(2, length, 1).flatten(1, 2)
        pairs = down.bmm(across.transpose(1, 2))
        return th.cat([part.flatten(1) for part in (pairs, x.sum(2), x.sum(3))], dim=1)

    def update(self, x: th.Tensor, weight: float) -> None:
        super().update(self.counts(x.float()), weight)

    def forward(self, x: th.Tensor) -> th.Tensor:
        x = x.float()
        return th.cat([x.flatten(1), super().forward(self.counts(x))], dim=1)
