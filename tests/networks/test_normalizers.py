"""What the networks are given of grids and of sparse observations."""

import itertools

import numpy as np
import pytest
import torch as th
from gymnasium import spaces
from tasks import Matching, Neighbours

from sb3_nesm import EVAL
from sb3_nesm.common.spaces import is_grid
from sb3_nesm.networks.normalizers import GridNormalizer, SparseNormalizer


@pytest.mark.parametrize("shape", [(5, 6, 2), (7, 7, 3), (4, 4, 4), (3, 2, 1)])
def test_a_grids_counts_by_hand(shape):
    grids, (rows, columns, channels) = np.random.default_rng(0).random((3, *shape)) < 0.4, shape
    pairs = np.zeros((3, channels, 3, channels, 5))
    for row, column, down, across in itertools.product(range(rows), range(columns), range(3), range(5)):
        if row + down < rows and 0 <= column + across - 2 < columns:
            pairs[:, :, down, :, across] += (
                grids[:, row + down, column, :, None] * grids[:, row, None, column + across - 2]
            )
    lines = (grids.sum(axis).transpose(0, 2, 1) for axis in (1, 2))
    expected = np.hstack([part.reshape(3, -1) for part in (pairs, *lines)])
    assert np.array_equal(GridNormalizer(shape).counts(th.tensor(grids).float()), expected)


def test_channels_may_come_first():
    grids = th.rand(2, 8, 9, 3, generator=th.Generator().manual_seed(0)).round()
    first = GridNormalizer((3, 8, 9)).counts(grids.permute(0, 3, 1, 2))
    assert th.equal(first, GridNormalizer((8, 9, 3)).counts(grids))


def test_only_small_boards_of_flags_are_grids():
    assert is_grid(spaces.Box(0, 1, (10, 10, 10), bool)) and is_grid(spaces.Box(0, 1, (4, 32, 32)))
    others = (0, 1, (84, 84, 3)), (0, 1, (8, 8, 13)), (0, 255, (7, 7, 3)), (-1, 1, (7, 7, 3)), (0, 1, (7, 7))
    assert not any(is_grid(spaces.Box(*arguments)) for arguments in others)


def test_what_is_learned_in_one_place_on_a_grid_holds_in_all():
    grids, sides = Neighbours().draw(300)
    model, plain = (
        EVAL("MlpPolicy", Neighbours(), policy_kwargs={"grid_counts": counts}, seed=0).learn(1500)
        for counts in (True, False)
    )
    right, plain_right = (np.mean(each.predict(grids, deterministic=True)[0] == sides) for each in (model, plain))
    assert right > 0.95 and plain_right < 0.7


@pytest.mark.parametrize("n", [1, 20])
def test_sparse_inputs_share_one_standard_deviation_and_others_keep_theirs(n):
    rng = np.random.default_rng(0)
    spikes = 100 * rng.normal(size=(4000, n)) * (rng.random((4000, n)) < 0.1)
    others = np.hstack([rng.normal(5, 3, (4000, 2)), np.eye(10)[rng.integers(10, size=4000)]])
    x, normalizer = th.tensor(np.hstack([spikes, others, np.zeros((4000, 1))])).float(), SparseNormalizer((n + 13,))
    normalizer.update(x, 1.0)
    spreads = normalizer.forward(x).std(0).tolist()
    assert sum(spreads[:n]) == pytest.approx(1, abs=0.01) and spreads[n:] == pytest.approx([1] * 12 + [0], abs=0.01)


@pytest.mark.parametrize(("actions", "pooled"), [(spaces.Box(-1, 1, (1,)), True), (spaces.Discrete(2), False)])
def test_sparse_inputs_are_pooled_for_box_actions_alone(actions, pooled):
    encoder = EVAL("MlpPolicy", Matching(3, spaces.Box(-1, 1, (3,)), None, actions)).policy.online.encoder
    assert isinstance(encoder.normalizers[None], SparseNormalizer) == pooled
