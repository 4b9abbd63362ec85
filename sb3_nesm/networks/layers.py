"""The building blocks of EVAL's networks."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch as th
from torch import nn
from torch.nn import functional as F

# From this width, products are several times quicker in bfloat16 on a processor that has instructions for it.
HALF_PRECISION_WIDTH = 192
NORM_EPSILON = 1e-5


def has_bfloat16() -> bool:
    """Whether this processor multiplies bfloat16 natively. Older versions of torch cannot say."""
    features: Any = getattr(th.cpu, "get_capabilities", dict)()
    return bool(features.get("avx512_bf16") or features.get("amx_bf16"))


def uniform(fan_in: float, *shape: int) -> nn.Parameter:
    """Weights as ``nn.Linear`` draws them. An infinite ``fan_in`` gives zeros."""
    bound = 1 / math.sqrt(fan_in)
    return nn.Parameter(th.empty(shape).uniform_(-bound, bound))


class Quick(nn.Module):
    """A module whose submodules are plain attributes too. torch's own look-up is a tenth of the cost of acting."""

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if isinstance(value, nn.Module):
            self.__dict__[name] = value


class Norm(nn.Module):
    """LayerNorm with no weights. It is given a gain and a shift that change nothing, or it would not be vectorised."""

    def __init__(self, width: int):
        super().__init__()
        self.shape = (width,)
        self._identity = {(th.device("cpu"), th.float32): (th.ones(width), th.zeros(width))}

    def arguments(self, x: th.Tensor) -> Any:
        """The shape, gain and shift for torch's functions."""
        if (pair := self._identity.get((x.device, x.dtype))) is None:
            pair = x.new_ones(self.shape), x.new_zeros(self.shape)
        return self.shape, *pair

    def forward(self, x: th.Tensor) -> th.Tensor:
        return th.layer_norm(x, *self.arguments(x))


class MLP(nn.Module):
    """
    A perceptron.

    At this size each call costs more than its arithmetic. So it uses torch's functions and not modules, and with
    ``layer_norm`` only the first layer has a bias and only the last hidden layer is normalised, which learns as well.

    :param sizes: The widths of the input, the hidden layers and the output
    :param activation_fn: The hidden layers' activation
    :param layer_norm: Whether to normalise the last hidden layer before its activation
    :param lookup: Whether the input is the index of a one-hot vector, rather than the vector
    :param from_zero: Whether the output starts at zero
    """

    def __init__(
        self,
        sizes: Sequence[int],
        activation_fn: type[nn.Module],
        layer_norm: bool,
        lookup: bool = False,
        from_zero: bool = True,
    ):
        super().__init__()
        self.rectified = activation_fn is nn.ReLU
        #: Each layer's product, weight, bias, norm and activation.
        self.layers: list[tuple[Any, ...]] = []
        for i, (n_in, n_out) in enumerate(pairwise(sizes)):
            to_go = len(sizes) - 2 - i
            fan_in = math.inf if from_zero and not to_go else n_in
            # A narrow output multiplies fastest from a transposed weight, and the other layers from a plain one.
            product = _look_up if lookup and i == 0 else _affine if to_go else F.linear
            weight = uniform(fan_in, *((n_out, n_in) if product is F.linear else (n_in, n_out)))
            bias = uniform(fan_in, n_out) if i == 0 or not layer_norm else None
            activation = (th.relu_ if self.rectified else activation_fn()) if to_go else None
            for name, part in (("weight", weight), ("bias", bias), ("activation", activation)):
                if isinstance(part, nn.Parameter | nn.Module):
                    setattr(self, f"{name}{i}", part)
            self.layers.append((product, weight, bias, Norm(n_out) if layer_norm and to_go == 1 else None, activation))

    def forward(self, x: th.Tensor, frozen: bool = False, ranking: bool = False) -> th.Tensor:
        """
        :param x: A batch of inputs
        :param frozen: Whether to keep gradients from the weights
        :param ranking: Whether only the order of each row's outputs matters
        """
        for product, weight, bias, norm, activation in self.layers:
            if frozen:
                weight, bias = weight.detach(), None if bias is None else bias.detach()
            x = product(x, weight, bias)
            if norm:  # a ReLU and a last layer without a bias keep their order under any rescaling
                x = x.sub_(x.mean(1, keepdim=True)) if ranking and self.rectified else norm.forward(x)
            if activation:
                x = activation(x)
        return x

    def gradients(self, x: th.Tensor, slope_at: Callable[[th.Tensor], th.Tensor]) -> list[th.Tensor]:
        """
        Backpropagation through ReLU layers without autograd, whose bookkeeping is half of a small network's step.

        :param x: A batch of inputs
        :param slope_at: Takes the outputs, and gives the loss's gradient there
        :return: The gradient for each of ``parameters()``
        """
        aten, tape = th.ops.aten, []
        for product, weight, bias, norm, activation in self.layers:
            y = before = product(x, weight, bias)
            statistics = None
            if norm:
                shape, gain, shift = norm.arguments(y)
                y, *statistics = th.native_layer_norm(y, shape, gain, shift, NORM_EPSILON)
            tape.append((x, before, statistics, y))
            x = y.relu_() if activation else y
        slope, gradients = slope_at(x), []
        for product, weight, bias, norm, activation in reversed(self.layers):
            x, before, statistics, y = tape.pop()
            if activation:
                slope = aten.threshold_backward.default(slope, y, 0)
            if statistics:
                shape, *identity = norm.arguments(y)
                wanted = True, False, False
                slope = aten.native_layer_norm_backward.default(slope, before, shape, *statistics, *identity, wanted)[0]
            if bias is not None:
                gradients.append(slope.sum(0))
            if product is _look_up:
                gradients.append(th.zeros_like(weight).index_add_(0, x, slope))
            else:
                gradients.append(slope.t().mm(x) if product is F.linear else x.t().mm(slope))
            if tape:
                slope = slope.mm(weight) if product is F.linear else F.linear(slope, weight)
        return gradients[::-1]


def _affine(x: th.Tensor, weight: th.Tensor, bias: th.Tensor | None) -> th.Tensor:
    return x.mm(weight) if bias is None else th.addmm(bias, x, weight)


def _look_up(index: th.Tensor, weight: th.Tensor, bias: th.Tensor) -> th.Tensor:
    return weight.index_select(0, index) + bias


class PlainCritics(nn.ModuleList):
    """Perceptrons that give a column each."""

    def forward(self, x: th.Tensor, frozen: bool = False) -> th.Tensor:
        return th.cat([critic.forward(x, frozen) for critic in self], dim=1)


class ResidualCritics(nn.Module):
    """
    Critics that give a column each, in one batched product a layer. A LayerNorm comes before each activation, and a
    skip goes round each hidden layer that keeps its width.

    :param sizes: The widths of the input and the hidden layers
    :param activation_fn: Their activation
    :param n_critics: How many
    """

    def __init__(self, sizes: Sequence[int], activation_fn: type[nn.Module], n_critics: int):
        super().__init__()
        self.n_critics, self.activation = n_critics, activation_fn()
        self.half_precision = min(sizes[1:], default=0) >= HALF_PRECISION_WIDTH and has_bfloat16()
        self.layers: list[tuple[nn.Parameter, nn.Parameter, Norm, bool]] = []
        for i, (n_in, n_out) in enumerate(pairwise(sizes)):
            weight, bias = uniform(n_in, n_critics, n_in, n_out), uniform(math.inf, n_critics, 1, n_out)
            self.register_parameter(f"weight{i}", weight)
            self.register_parameter(f"bias{i}", bias)
            self.layers.append((weight, bias, Norm(n_out), i > 0 and n_in == n_out))
        self.readout, self.level = uniform(math.inf, n_critics, 1, sizes[-1]), uniform(math.inf, n_critics, 1)

    def forward(self, x: th.Tensor, frozen: bool = False) -> th.Tensor:
        def use(weight: th.Tensor, dtype: th.dtype = th.float32) -> th.Tensor:
            return (weight.detach() if frozen else weight).to(dtype)

        dtype = th.bfloat16 if self.half_precision and x.is_cpu else th.float32
        x = x.to(dtype).expand(self.n_critics, -1, -1)
        for weight, bias, norm, skips in self.layers:
            y = self.activation(norm.forward(x.bmm(use(weight, dtype)) + use(bias, dtype)))
            x = x + y if skips else y
        return ((x * use(self.readout)).sum(2) + use(self.level)).T

    def restore_norms(self) -> None:
        """Scale each hidden layer back to the norm that it was born with, so that the step size keeps its meaning."""
        for weight, bias, *_ in self.layers:
            if weight.requires_grad:
                factor = math.sqrt(weight.shape[2] / 3) / th.linalg.vector_norm(weight, dim=(1, 2), keepdim=True)
                weight.mul_(factor), bias.mul_(factor)
