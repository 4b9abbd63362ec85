"""Turning a function that trains a network into one compiled graph."""

from collections.abc import Callable, Sequence
from typing import Any

import torch as th

Step = Callable[..., Sequence[th.Tensor]]


def require_compiler() -> None:
    """Raise a ``RuntimeError`` unless torch can find a C++ compiler."""
    from torch._inductor import cpp_builder, exc  # slow to import

    try:
        cpp_builder.get_cpp_compiler()
    except exc.InvalidCxxCompiler as error:
        raise RuntimeError(
            "compile=True needs a C++ compiler, and none was found. Install g++ or clang, or name one in the "
            "CXX environment variable, or pass compile=False."
        ) from error


def compile_step(step: Step, state: list[th.Tensor], batch: Sequence[th.Tensor]) -> Step:
    """
    Record what ``step(*batch)`` does, autograd's backward pass included, and compile that.

    :param step: A function of a batch of tensors
    :param state: The other tensors that it reads or changes. They are left as they were.
    :param batch: An example, which fixes the shapes
    :return: A function of ``(*state, *batch)``
    """
    from torch import _inductor  # slow to import
    from torch.fx.experimental.proxy_tensor import make_fx

    require_compiler()
    before = [tensor.detach().clone() for tensor in state]
    try:
        graph = make_fx(lambda *tensors: step(*tensors[len(state) :]))(*state, *batch)
    finally:
        with th.no_grad():
            th._foreach_copy_(state, before)
    inputs: list[Any] = [tensor.detach() for tensor in (*state, *batch)]
    graph = make_fx(graph, tracing_mode="fake", _allow_non_fake_inputs=True)(*inputs)
    options = {"cpp_wrapper": batch[0].device.type == "cpu", "size_asserts": False}
    return _inductor.compile(graph, inputs, options=options)  # type: ignore[no-any-return]


class CudaGraph:
    """
    Runs a step once as it is, and from then on replays a capture of it with a single launch.

    :param step: A function of a batch of CUDA tensors
    """

    def __init__(self, step: Step):
        self.step = step
        self.graph: Any = None

    def __call__(self, *batch: th.Tensor) -> Sequence[th.Tensor]:
        if self.graph is None:
            outputs = self.step(*batch)
            self.inputs, self.graph = [tensor.clone() for tensor in batch], th.cuda.CUDAGraph()
            with th.cuda.graph(self.graph):
                self.outputs = self.step(*self.inputs)
            return outputs
        th._foreach_copy_(self.inputs, batch)
        self.graph.replay()
        return [output.clone() for output in self.outputs]
