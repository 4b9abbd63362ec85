"""The scalars that a policy learns or counts beside its weights."""

from dataclasses import dataclass


@dataclass
class Estimates:
    """
    Saved in the policy's state dict as one vector, in this order: add new fields at the end.

    The networks give values in units of ``scale``, so that the reward's units are no hyperparameter.
    """

    #: The rate in the targets, in the environment's reward per unit of time.
    theta: float = 0.0
    #: The same, as measured for users by ``Learner._measure_rate``.
    measured_rate: float = 0.0
    #: The size of a typical reward.
    scale: float = 1.0
    #: β times ``scale``.
    sharpness: float = 3.0
    #: The same for the softer policy that explores.
    behaviour_sharpness: float = 3.0
    reward_mean: float = 0.0
    reward_variance: float = 0.0
    duration_mean: float = 1.0
    #: The latest loss, in units of ``scale`` squared.
    loss: float = 0.0
    #: The policy's latest entropy, in nats.
    entropy: float = 0.0
    #: The age at which a termination was first replayed, or 0. From then on the reward's origin matters.
    first_ending: float = 0.0
    #: Environment steps taken over the model's whole life, plus gradient steps taken without an environment.
    age: float = 0.0
    #: Gradient steps taken over the model's whole life.
    updates: float = 0.0
    #: The age at which the lagged network was last due.
    lagged_age: float = 0.0
    #: 1 until a reward or a termination has said something about the state, and then falling to 0.
    curious: float = 1.0
    #: PPI's swaps done, its swaps asked for, and the steps since it last asked.
    swaps: float = 0.0
    swaps_due: float = 0.0
    steps_since_swap: float = 0.0
    #: ``sharpness`` at the last swap.
    swapped_sharpness: float = 1.0
    #: The share of the original prior in PPI's, which keeps an early mistake recoverable.
    prior_floor: float = 1.0

    @property
    def beta(self) -> float:
        """β in the environment's reward units."""
        return self.sharpness / self.scale
