"""
Large deviations of the reward, from an environment that can only be simulated.

``simulation`` records a run, ``fitting`` learns the tilted matrix's eigenvectors from half of it, ``quotient`` turns
them into an eigenvalue on the other half, ``crossing`` decides when to stop and what to trust, ``estimator`` is the
entry point, and ``result`` holds the answer.
"""

from sb3_nesm.rare_events.estimator import estimate_scgf
from sb3_nesm.rare_events.result import SCGFEstimate

__all__ = ["SCGFEstimate", "estimate_scgf"]
