"""The package as users install it: from a wheel and from a git URL, outside the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SOURCES = ("sb3_nesm", "hyperparams")
PIP = (sys.executable, "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--no-index", "--no-compile")


def call(*command: str | Path, **kwargs) -> str:
    result = subprocess.run(command, capture_output=True, text=True, **kwargs)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def files(folder: Path) -> set[Path]:
    return {path.relative_to(folder) for path in folder.rglob("*") if path.suffix in (".py", ".yml", ".typed")}


def assert_complete(site: Path) -> None:
    expected = files(ROOT / "sb3_nesm") | {"hyperparams" / path for path in files(ROOT / "hyperparams")}
    assert files(site / "sb3_nesm") == expected, "setup.cfg must list every package"


@pytest.fixture
def source(tmp_path) -> Path:
    folder = tmp_path / "source"
    for name in SOURCES:
        shutil.copytree(ROOT / name, folder / name, ignore=shutil.ignore_patterns("__pycache__"))
    for path in ROOT.iterdir():
        if path.is_file() and path.name != ".git":
            shutil.copy(path, folder)
    return folder


def test_a_wheel_trains_with_its_own_hyperparameters(source, tmp_path):
    call(sys.executable, "-m", "build", "--no-isolation", source)  # The wheel is built from the source archive.
    site = tmp_path / "site"
    call(*PIP, "--target", site, *source.glob("dist/*.whl"))
    assert_complete(site)
    command = ["train", "--algo", "eval_ppi", "--env", "CartPole-v1", "-n", "64"]
    output = call(site / "bin" / "sb3-nesm", *command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)})
    assert str(site / "sb3_nesm" / "hyperparams" / "eval_ppi.yml") in output
    assert (tmp_path / "logs/eval_ppi/CartPole-v1_1/CartPole-v1.zip").is_file()


def test_a_git_url_installs_the_same_files(source, tmp_path):
    git = ("git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-C", source)
    for arguments in (["init"], ["add", "."], ["commit", "-m", "Add the sources"]):
        call(*git, *arguments)
    call(*PIP, "--target", tmp_path / "site", f"git+{source.as_uri()}")
    assert_complete(tmp_path / "site")


def test_the_core_imports_no_extra():
    loaded = call(sys.executable, "-c", "import sys, sb3_nesm, sb3_nesm.cli; print(*sys.modules)").split()
    assert "sb3_nesm" in loaded
    assert not {"rl_zoo3", "sb3_contrib", "optuna", "ray", "onnx", "joblib"} & set(loaded)
