"""The zoo's experiment manager, for our algorithms and for environments without a time limit."""

from collections import OrderedDict
from copy import deepcopy
from pprint import pprint
from typing import Any

from rl_zoo3.exp_manager import ExperimentManager

from sb3_nesm.zoo.algos import OUR_ALGOS
from sb3_nesm.zoo.errors import InputError
from sb3_nesm.zoo.hyperparams import default_file, read_entry
from sb3_nesm.zoo.tasks import Task


class Experiment(ExperimentManager):
    """An ``ExperimentManager`` that finds our YAMLs, checks hyperparameters and keeps evaluation finite.

    It takes the arguments of the zoo's class.
    """

    def __init__(self, *args: Any, config: str | None = None, **kwargs: Any) -> None:
        super().__init__(*args, config=config, **kwargs)  # type: ignore[misc]
        if config is None and self.algo in OUR_ALGOS:
            self.config = default_file(self.algo)

    def read_hyperparameters(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the hyperparameters to train with, and a copy to save beside the model."""
        print(f"Loading hyperparameters from: {self.config}")
        overrides: dict[str, Any] = {}
        if self.trial_id is not None:
            if not (self.storage and self.study_name):
                raise InputError("--trial-id needs --storage and --study-name")
            overrides |= self.load_trial(self.storage, self.study_name, self.trial_id)
        overrides |= self.custom_hyperparams or {}
        if self.env_kwargs:
            overrides["env_kwargs"] = self.env_kwargs
        if self.n_timesteps > 0:
            overrides["n_timesteps"] = self.n_timesteps
        entry = read_entry(self.algo, self.env_name.gym_id, self.config, overrides)
        if "n_timesteps" not in entry:
            raise InputError(f"{self.config} gives {self.env_name.gym_id} no n_timesteps. Add it, or pass -n.")

        self.eval_env_kwargs = self.eval_env_kwargs or entry.get("env_kwargs", {})
        if self.eval_freq > 0 or self.optimize_hyperparameters:
            self.eval_env_kwargs = capped_env_kwargs(self.env_name.gym_id, entry, self.eval_env_kwargs)
        saved = OrderedDict(sorted(entry.items()))
        pprint(saved)
        return deepcopy(entry), saved

    @staticmethod
    def _preprocess_schedules(hyperparams: dict[str, Any]) -> dict[str, Any]:
        # The zoo takes any text for a linear schedule.
        kept = {"learning_rate": hyperparams.pop("learning_rate")} if hyperparams.get("learning_rate") == "auto" else {}
        return ExperimentManager._preprocess_schedules(hyperparams) | kept


def capped_env_kwargs(env_id: str, entry: dict[str, Any], env_kwargs: dict[str, Any]) -> dict[str, Any]:
    """Add a time limit to an evaluation environment's arguments, if it has none.

    :param env_id: a registered environment
    :param entry: zoo hyperparameters, for their wrappers
    :param env_kwargs: the evaluation environment's arguments
    """
    cap = Task.of(env_id, {**entry, "env_kwargs": env_kwargs}).episode_cap
    if cap is None:
        return env_kwargs
    print(f"{env_id} may never end, so an evaluation episode lasts at most {cap} steps")
    return {**env_kwargs, "max_episode_steps": cap}
