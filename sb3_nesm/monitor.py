"""SB3's ``Monitor``, for episodes that never end."""

from collections.abc import Iterator
from typing import Any

from stable_baselines3.common.monitor import Monitor


class _Tally:
    """Stands in for a list that is only ever appended to, summed and measured."""

    def __init__(self) -> None:
        self.total, self.count = 0.0, 0

    def append(self, reward: float) -> None:
        self.total += reward
        self.count += 1

    def __iter__(self) -> Iterator[float]:
        yield self.total

    def __len__(self) -> int:
        return self.count


class EndlessMonitor(Monitor):
    """Keeps an episode's total where ``Monitor`` keeps every reward, which costs 40 MB for each million steps."""

    def reset(self, **kwargs: Any) -> Any:
        result = super().reset(**kwargs)
        self.rewards = _Tally()  # type: ignore[assignment]
        return result
