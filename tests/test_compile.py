import pytest
import torch as th
from tasks import vector_matching
from test_pipelines import BatchNormed

from sb3_nesm import EVAL, PPICallback


class Steady(BatchNormed):
    """Without dropout, whose draws differ once compiled."""

    def __init__(self, space):
        super().__init__(space)
        self.net = self.net[:2]


@pytest.mark.parametrize(
    ("env", "arguments"),
    [
        ("CartPole-v1", {"policy_kwargs": {"optimizer_kwargs": {"weight_decay": 0.01}}}),
        ("Pendulum-v1", {"max_grad_norm": 1.0}),
        (
            None,
            {
                "beta": 2,
                "risk": 1,
                "policy_kwargs": {"features_extractor_class": Steady, "optimizer_class": th.optim.SGD},
            },
        ),
    ],
)
def test_the_compiled_step_gives_the_eager_numbers(env, arguments):
    def state(compile):
        model = EVAL("MlpPolicy", env or vector_matching(), compile=compile, gradient_steps=8, seed=0, **arguments)
        model.learn(288, callback=PPICallback())
        model.set_parameters(model.get_parameters())  # the optimiser's state moves to new tensors
        model.learn(32)
        assert bool(model._updater._compiled) == compile
        return model.policy.state_dict()

    th.testing.assert_close(state(True), state(False), atol=2e-4, rtol=1e-3)


def test_without_a_compiler_the_error_says_so():
    from torch._inductor import config

    with config.patch({"cpp.cxx": ("no-such-compiler",)}), pytest.raises(RuntimeError, match=r"needs a C\+\+ compiler"):
        EVAL("MlpPolicy", "CartPole-v1", compile=True)
