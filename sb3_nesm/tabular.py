"""The checked array form of a finite MDP, shared by the exact solver and the bundled environments."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

#: How far a probability distribution may sum from 1. It admits float32 rounding.
SUM_TOLERANCE = 1e-6


@dataclass(frozen=True, eq=False)
class MDP:
    """
    A finite MDP as a list of outcomes, sorted by row. The row of state s and action a is ``s * n_actions + a``.

    Two outcomes of one row may share a next state and differ in reward. Build one with :meth:`from_arrays`.

    :param n_actions: Number of actions in every state
    :param offsets: The outcomes of row i are ``offsets[i]:offsets[i + 1]``
    :param next_states: Next state of each outcome
    :param probabilities: Probability of each outcome, never zero
    :param rewards: Reward of each outcome
    :param durations: Duration of each outcome
    :param start: Distribution of the first state
    :param observations: What an agent sees in each state, if known. States past its end are never seen.
    """

    n_actions: int
    offsets: np.ndarray
    next_states: np.ndarray
    probabilities: np.ndarray
    rewards: np.ndarray
    durations: np.ndarray
    start: np.ndarray
    observations: np.ndarray | None = None

    @property
    def n_states(self) -> int:
        """Number of states."""
        return len(self.start)

    @cached_property
    def rows(self) -> np.ndarray:
        """Row of each outcome."""
        return np.repeat(np.arange(len(self.offsets) - 1), np.diff(self.offsets))

    @cached_property
    def states(self) -> np.ndarray:
        """State that each outcome leaves."""
        return self.rows // self.n_actions

    def state_matrix(self, weights: np.ndarray) -> sparse.csr_array:
        """
        Sum a weight per outcome into a matrix of shape (S, S), which stores no zeros.

        :param weights: One number per outcome
        """
        # Older versions of scipy's graph routines take only 32-bit indices.
        indices = self.next_states.astype(np.intc), self.offsets[:: self.n_actions].astype(np.intc)
        matrix = sparse.csr_array((weights.astype(float), *indices), (self.n_states,) * 2)
        matrix.eliminate_zeros()
        matrix.sum_duplicates()
        return matrix

    def state_sums(self, weights: np.ndarray) -> np.ndarray:
        """
        Sum a weight per outcome over the outcomes of each state.

        :param weights: One number per outcome
        """
        return np.add.reduceat(weights, self.offsets[: -1 : self.n_actions])

    @classmethod
    def from_arrays(cls, P: Any, R: Any, start: Any = None, durations: Any = None) -> MDP:
        """
        Check the arrays of an MDP or a Markov chain, and list their outcomes.

        :param P: ``P[s, a, s']``, or a matrix of shape (S·A, S), dense or sparse. A Markov chain has A = 1.
        :param R: ``R[s]``, ``R[s, a]``, ``R[s, a, s']``, or a matrix of shape (S·A, S), dense or sparse
        :param start: Distribution of the first state, or its index. Uniform by default.
        :param durations: Positive length of a step, in any of the shapes of ``R``. 1 by default.
        """
        matrix = _transition_matrix(P)
        n_states = matrix.shape[1]
        lengths = _per_outcome(1.0 if durations is None else durations, matrix, "durations")
        if (lengths <= 0).any():
            raise ValueError(f"durations must be positive, but one is {lengths.min()}")
        return cls(
            n_actions=matrix.shape[0] // n_states,
            offsets=matrix.indptr,
            next_states=matrix.indices,
            probabilities=matrix.data,
            rewards=_per_outcome(R, matrix, "R"),
            durations=lengths,
            start=start_distribution(start, n_states),
        )


def distribution(values: Any, shape: tuple[int, ...], name: str) -> np.ndarray:
    """
    Check that ``values`` holds probability distributions along its last axis, and remove their rounding error.

    :param values: An array of the given shape, or one distribution for all rows
    :param shape: Shape of the result
    :param name: What the error messages call it
    """
    array = np.asarray(values, dtype=float)
    if array.shape not in (shape, shape[-1:]):
        raise ValueError(f"{name} must have shape {shape}, not {array.shape}")
    totals = array.sum(axis=-1, keepdims=True)
    if not (array >= 0).all() or not (abs(totals - 1) <= SUM_TOLERANCE).all():
        raise ValueError(f"{name} must hold probabilities: none negative or NaN, and summing to 1")
    return np.broadcast_to(array / totals, shape).copy()


def start_distribution(start: Any, n_states: int) -> np.ndarray:
    """
    Return the distribution of the first state.

    :param start: A distribution, the index of a state, or None for the uniform distribution
    :param n_states: Number of states
    """
    if start is None:
        return np.full(n_states, 1 / n_states)
    if isinstance(start, int | np.integer):
        if not 0 <= start < n_states:
            raise ValueError(f"start must be a state from 0 to {n_states - 1}, not {start}")
        return (np.arange(n_states) == start).astype(float)
    return distribution(start, (n_states,), "start")


def _transition_matrix(P: Any) -> sparse.csr_array:
    """Copy P to a sparse matrix of shape (S·A, S) whose rows sum to 1."""
    if not sparse.issparse(P):
        P = np.asarray(P, dtype=float)
    shape = P.shape
    if len(shape) == 3 and shape[0] == shape[2] > 0:
        P = P.reshape((shape[0] * shape[1], shape[2]))
    if P.ndim != 2 or 0 in shape or P.shape[0] % P.shape[1]:
        raise ValueError(f"P must have shape (S, A, S), (S·A, S) or (S, S), not {shape}")
    matrix = sparse.csr_array(P, dtype=float, copy=True)
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    if not (matrix.data > 0).all():
        raise ValueError("P must hold probabilities, but has a negative or NaN entry")
    totals = matrix.sum(axis=1)
    worst = int(np.argmax(abs(totals - 1)))
    if abs(totals[worst] - 1) > SUM_TOLERANCE:
        state, action = divmod(worst, matrix.shape[0] // matrix.shape[1])
        raise ValueError(f"P must sum to 1 over next states, but state {state}, action {action} has {totals[worst]}")
    matrix.data /= np.repeat(totals, np.diff(matrix.indptr))
    return matrix


def _per_outcome(values: Any, matrix: sparse.csr_array, name: str) -> np.ndarray:
    """Read a number, or an array indexed by s, by (s, a) or by (s, a, s'), at each stored entry of P."""
    if values is None:
        raise ValueError(f"{name} is missing")
    n_rows, n_states = matrix.shape
    n_actions = n_rows // n_states
    rows = np.repeat(np.arange(n_rows), np.diff(matrix.indptr))
    if not sparse.issparse(values):
        values = np.asarray(values, dtype=float)
    if values.shape in (matrix.shape, (n_states, n_actions, n_states)):
        values = values.reshape(matrix.shape)
        result = (sparse.csr_array(values) if sparse.issparse(values) else values)[rows, matrix.indices]
    elif values.shape == (n_states, n_actions):
        result = (values.toarray() if sparse.issparse(values) else values).ravel()[rows]
    elif values.shape in ((), (n_states,)):
        result = np.broadcast_to(values, n_states)[rows // n_actions]
    else:
        raise ValueError(
            f"{name} must have shape {(n_states,)}, {(n_states, n_actions)}, {(n_states, n_actions, n_states)} "
            f"or {matrix.shape}, not {values.shape}"
        )
    if not np.isfinite(result).all():
        raise ValueError(f"{name} must be finite, but has a NaN or infinite entry")
    return np.asarray(result, dtype=float)
