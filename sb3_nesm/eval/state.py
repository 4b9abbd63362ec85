"""The scalars that a policy learns or counts beside its weights, by owner. They are saved by name."""

import math
from dataclasses import dataclass, field


@dataclass
class Clock:
    """The model's whole life, across calls of ``learn``, saves and loads."""

    #: Environment steps, plus gradient steps taken without an environment.
    age: float = 0.0
    #: Environment steps alone.
    experience: float = 0.0
    #: Gradient steps.
    updates: float = 0.0
    #: The age when ``train`` was last called.
    trained_at: float = 0.0
    #: The age and the gradient steps when the lagged network was last due.
    lagged_age: float = 0.0
    lagged_updates: float = 0.0


@dataclass
class Rate:
    """θ, in the environment's reward per unit of time. Kept by ``rate.py``."""

    #: The rate in the targets.
    theta: float = 0.0
    #: The rate that users see.
    measured: float = 0.0
    #: The running mean of the time that its measurements covered, and the experience at the last one.
    measured_time: float = 0.0
    measured_at: float = 0.0
    #: The range that the replayed rewards allow.
    low: float = math.inf
    high: float = -math.inf
    #: Running means for each step of the deterministic policy's trials.
    trial_reward: float = 0.0
    trial_time: float = 0.0
    #: Running means of how far the latest measurements or trials lay from the estimate, and of the square of that.
    miss: float = 0.0
    squared_miss: float = 0.0


@dataclass
class Scale:
    """The size of the rewards, which is the networks' unit. Kept by ``scale.py``."""

    value: float = 1.0
    #: Running moments of the replayed steps.
    mean: float = 0.0
    variance: float = 0.0
    duration: float = 1.0
    #: The same for the latest steps taken.
    recent_mean: float = 0.0
    recent_variance: float = 0.0
    #: The two highest and the two lowest rewards so far.
    highest: float = -math.inf
    next_highest: float = -math.inf
    lowest: float = math.inf
    next_lowest: float = math.inf


@dataclass
class Temperature:
    """Kept by ``temperature.py``."""

    #: β times the reward scale.
    sharpness: float = 3.0
    #: The same for the softer policy that explores.
    behaviour_sharpness: float = 3.0
    #: The policy's latest entropy, in nats.
    entropy: float = 0.0


@dataclass
class Episodes:
    """How episodes end. Kept by ``endings.py``."""

    #: Counts over the model's life. Endings are terminations and truncations.
    terminations: float = 0.0
    endings: float = 0.0
    #: Running means for each step taken.
    reward: float = 0.0
    time: float = 0.0
    terminated: float = 0.0
    truncated: float = 0.0
    #: Running moments of the exploring episodes' returns and lengths, and of their product.
    mean_return: float = 0.0
    return_variance: float = 0.0
    mean_length: float = 0.0
    length_variance: float = 0.0
    covariance: float = 0.0
    #: The automatic reset delay, in steps.
    delay: float = 100.0
    #: Whether V after an ending is held at ``end_value``, in units of the scale, so that θ follows from it.
    anchored: float = 0.0
    end_value: float = 0.0

    @property
    def episodic(self) -> bool:
        """Whether episodes end again and again, and can terminate. One ending does not show that."""
        return self.terminations >= 1 and self.endings >= 2

    @property
    def of_one_length(self) -> bool:
        """Whether all the exploring episodes so far have been equally long."""
        return bool(self.mean_length) and not self.length_variance

    @property
    def charged_delay(self) -> float:
        """The automatic delay, or none while all episodes are of one length: it would add only noise to their rank."""
        return 0.0 if self.of_one_length else self.delay


@dataclass
class Fit:
    """Kept by ``updates.py`` and ``curiosity.py``."""

    #: The latest loss, in units of the scale squared.
    loss: float = 0.0
    #: 1 until a reward or a termination has said something about the state, and then falling to 0.
    curious: float = 1.0


@dataclass
class PPI:
    """Posterior policy iteration. ``PPICallback`` asks for swaps, and ``copies.py`` does them."""

    swaps: float = 0.0
    due: float = 0.0
    steps_since_due: float = 0.0
    #: The sharpness at the last swap.
    sharpness: float = 1.0
    #: The share of the original prior in PPI's, which keeps an early mistake recoverable.
    floor: float = 1.0


@dataclass
class State:
    """All of them."""

    clock: Clock = field(default_factory=Clock)
    rate: Rate = field(default_factory=Rate)
    scale: Scale = field(default_factory=Scale)
    temperature: Temperature = field(default_factory=Temperature)
    episodes: Episodes = field(default_factory=Episodes)
    fit: Fit = field(default_factory=Fit)
    ppi: PPI = field(default_factory=PPI)

    @property
    def beta(self) -> float:
        """β in the environment's reward units."""
        return self.temperature.sharpness / self.scale.value

    def by_name(self) -> dict[str, float]:
        """Each scalar under a name such as ``rate.theta``."""
        return {f"{owner}.{name}": value for owner, part in vars(self).items() for name, value in vars(part).items()}

    def set(self, name: str, value: float) -> None:
        """Set a scalar by such a name."""
        owner, _, name = name.partition(".")
        setattr(getattr(self, owner), name, value)
