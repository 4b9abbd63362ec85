import pytest

from sb3_nesm import EVAL, head_start
from sb3_nesm.estimates import Estimates


@pytest.mark.parametrize(
    ("first_ending", "automatic", "box", "end"),
    [(0, True, False, 20_000), (9, True, False, 40_000), (0, True, True, 40_000), (9, False, True, 20_000)],
)
def test_the_head_start_falls_to_exactly_zero(first_ending, automatic, box, end):
    def strength(age):
        return head_start.strength(Estimates(age=age, first_ending=first_ending), automatic, box)

    assert strength(0) == 1 > strength(end - 1) > 0 == strength(end) == strength(10 * end)


def test_caution_needs_endings_and_varied_rewards_and_stops():
    noisy = {"reward_variance": 3.0, "scale": 2.0}
    assert head_start.caution(Estimates(age=100, first_ending=9, **noisy)) == 0.75
    assert head_start.caution(Estimates(age=100, **noisy)) == 0
    assert head_start.caution(Estimates(age=40_000, first_ending=9, **noisy)) == 0
    assert head_start.caution(Estimates(age=100, first_ending=9)) == 0


@pytest.mark.parametrize(
    ("arguments", "variance", "length"), [({}, 0, 16), ({}, 1, 6), ({"damping": 0}, 1, 16), ({"beta": 1}, 1, 16)]
)
def test_caution_shortens_the_windows(arguments, variance, length):
    model = EVAL("MlpPolicy", "CartPole-v1", seed=0, **arguments).learn(288)
    model.policy.estimates.reward_variance = variance * model.policy.estimates.scale**2
    assert model._replay(32, 128).shape[0] == length
