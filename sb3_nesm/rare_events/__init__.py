"""
Large deviations of the reward, from an environment that can only be simulated.

``simulation`` records a run. If its observations repeat, ``table`` solves for the tilted matrix's eigenvectors.
Otherwise ``fitting`` learns them with a network, which ``crossing`` trains on each half and measures on the other.
``quotient`` turns eigenvectors into an eigenvalue with its error, ``support`` decides what to trust, ``estimator`` is
the entry point, and ``result`` holds the answer.
"""

from sb3_nesm.rare_events.estimator import estimate_scgf
from sb3_nesm.rare_events.result import SCGFEstimate

__all__ = ["SCGFEstimate", "estimate_scgf"]
