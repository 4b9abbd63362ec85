"""The benchmark suite scores against the truth, and resumes."""

import json
from dataclasses import replace
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from pytest import approx

from sb3_nesm import envs, exact, zoo
from sb3_nesm.compare.records import Curve, Run, load_runs
from sb3_nesm.compare.training import train


@pytest.fixture
def suite(monkeypatch):
    from benchmarks import suite

    zoo.register()
    # Starting a worker costs more than these runs do.
    monkeypatch.setattr(suite, "train_all", lambda runs, packages, *_: (train(each, packages) for each in runs))
    return suite


def best_policy(task):
    if hasattr(task, "optimal_action"):
        return task.optimal_action
    if hasattr(task, "best_actions"):
        return lambda _: task.best_actions()
    return lambda _: exact.solve(task).policy.argmax(axis=1)


@pytest.mark.parametrize("name", ["regulator", "mdp", "inventory", "quit-drawn", "HeavenAndHell"])
def test_the_best_policy_has_no_gap(suite, name):
    judge = suite.Judge(suite.planned_runs(suite.FAMILIES[name], "eval:default", 1)[0], None)
    policy = best_policy(judge.task)
    judge.model = SimpleNamespace(predict=lambda obs, **_: (policy(obs), None), get_vec_normalize_env=lambda: None)
    assert judge._evaluate() == (approx(judge._optimum()), 0)


def test_a_row_gives_the_median_and_the_worst(suite):
    family = suite.FAMILIES["inventory"]
    settings = suite.planned_runs(family, "eval:default", 0)[0]
    final = json.dumps({"earned": -2, "spread": 4})
    runs = [Run(settings, "done", final, Curve([100_000], [score]), -10, theta=-1) for score in (-10.1, -12, -10.2)]
    cells = list(suite.cells("inventory", family, [*runs, Run(settings, "failed")], 100_000))
    assert cells[4:] == ["2.0%", "20.0%", "5.0%", "2/4", "25.0%", "25.0%"]


def test_it_draws_a_task_for_each_seed_and_resumes(suite, tmp_path, capsys):
    flags = ["--families", "chain", "--steps", "200", "--first-seed", "5", "--out", str(tmp_path), "--instances"]
    assert suite.main([*flags, "1"]) == suite.main([*flags, "2"]) == 0
    assert "1 already in" in capsys.readouterr().out
    runs = load_runs(tmp_path)
    assert [run.optimum for run in runs] == approx([exact.optimal_rate(envs.random_chain(seed)) for seed in (5, 6)])
    assert all(np.isfinite(suite.theta_error(run)) for run in runs)


def test_a_written_table_replaces_its_namesake_and_survives_the_docs_generator(suite, tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# Results\n")
    for name, median in (("defaults", "1.0%"), ("ablation", "2.0%"), ("defaults", "3.0%")):
        suite.write_table(name, [["mdp", "`eval`", "gap", "1,000", median, "4.0%", "5.0%", "3/3", "-", "-"]], page)
    text = page.read_text("utf-8")
    assert "1.0%" not in text and text.index("| gap | 3.0% |") < text.index("| gap | 2.0% |")
    assert suite.tables.with_tables(page) == text


@pytest.mark.parametrize(
    ("flags", "cause"),
    [(["--instances", "0"], "at least 1"), (["eval:n_stepz=1"], "n_stepz"), (["eval:frame_stack=2"], "frame_stack")],
)
def test_bad_flags_are_named(suite, flags, cause, capsys):
    with pytest.raises(SystemExit):
        suite.main([*flags, "--families", "mdp"])
    assert cause in capsys.readouterr().err


def test_the_ablation_names_the_families_that_an_ingredient_matters_on(suite, tmp_path, monkeypatch):
    from benchmarks import ablation

    for switch, names in ablation.INGREDIENTS.items():
        assert all(suite.FAMILIES[name].quick for name in names)
        assert suite.planned_runs(suite.FAMILIES["CartPole"], ablation.variant(switch), 0)
    (page := tmp_path / "page.md").write_text("# Results\n")
    monkeypatch.setattr(suite, "PAGE", page)
    monkeypatch.setattr(suite.tables, "DATA", tmp_path)
    monkeypatch.setattr(suite, "FAMILIES", {"mdp": replace(suite.FAMILIES["mdp"], quick=(1, 2000))})
    monkeypatch.setattr(ablation, "INGREDIENTS", {"learning_rate=0": {"mdp"}, "curiosity=0": {"mdp"}})
    monkeypatch.setattr("sys.argv", ["ablation.py"])
    ablation.main()
    assert "| `learning_rate=0` | 1 | mdp | none |\n| `curiosity=0` | 1 | none | none |" in page.read_text("utf-8")


def test_the_quicker_mobile_task_has_the_packages_own_steps(suite):
    pytest.importorskip("mobile_env")
    pair = gym.make("Suite/MobileSmall-v0"), gym.make("mobile_env:mobile-small-central-v0")
    obs = [env.reset()[0] for env in pair]
    for _ in range(99):
        action = pair[0].unwrapped.strongest_cell(obs[0][None])[0]
        obs, rewards, *_ = zip(*(env.step(action) for env in pair), strict=True)
        assert obs[0] == approx(obs[1]) and rewards[0] == approx(rewards[1])
    assert not np.array_equal(*(pair[0].reset(seed=seed)[0] for seed in (1, 2)))
