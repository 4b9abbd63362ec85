"""The algorithms that this package adds to the zoo."""

import inspect
from typing import Any

from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_nesm import EVAL, PAPER


class PaperEVAL(EVAL):
    """``EVAL`` with ``PAPER`` as its defaults, since the zoo needs a class for each name."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        policy_kwargs = {**PAPER.get("policy_kwargs", {}), **(kwargs.get("policy_kwargs") or {})}
        super().__init__(*args, **{**PAPER, **kwargs, "policy_kwargs": policy_kwargs})


OUR_ALGOS: dict[str, type[BaseAlgorithm]] = {"eval": EVAL, "eval_ppi": EVAL, "eval_paper": PaperEVAL}


def constructor_parameters(cls: type) -> dict[str, inspect.Parameter]:
    """The named arguments of a class's constructor, following ``**kwargs`` up to its base classes.

    :param cls: an algorithm, a policy or a callback
    """
    found: dict[str, inspect.Parameter] = {}
    for base in cls.__mro__[:-1]:
        parameters = inspect.signature(base).parameters.values()
        found = {p.name: p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)} | found
        if all(p.kind is not p.VAR_KEYWORD for p in parameters):
            break
    return found
