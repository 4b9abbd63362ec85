"""The checked array form of a finite MDP, shared by the exact solver and the bundled environments."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy import sparse

#: How far a probability distribution may sum from 1. It admits float32 rounding.
SUM_TOLERANCE = 1e-6
_TOOLBOX_ADVICE = "For pymdptoolbox's layout [a][s, s'], convert with P, R = exact.from_toolbox(P, R)"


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
    :param action_sizes: The choices in each dimension, if the actions number those of a MultiDiscrete space in C order
    :param empty: Flags, of shape (S, A), for the actions whose row of P is empty, or None if there are none. No policy
        may take one. A loop stands in for its outcomes.
    :param masks_empty: Whether the task itself masks those actions, so that the default policy leaves them out
    """

    n_actions: int
    offsets: np.ndarray
    next_states: np.ndarray
    probabilities: np.ndarray
    rewards: np.ndarray
    durations: np.ndarray
    start: np.ndarray
    observations: np.ndarray | None = None
    action_sizes: tuple[int, ...] = ()
    empty: np.ndarray | None = None
    masks_empty: bool = False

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

        :param P: ``P[s, a, s']``; a matrix of shape (S·A, S), dense or sparse; or a list of a matrix per action.
            A Markov chain has A = 1.
        :param R: ``R[s]``, ``R[s, a]``, or any of the forms of ``P``
        :param start: Distribution of the first state, or its index. Uniform by default.
        :param durations: Length of a step, 0 or more, in any of the shapes of ``R``. 1 by default.
        """
        matrix, empty = _transition_matrix(P)
        n_states = matrix.shape[1]
        lengths = _per_outcome(1.0 if durations is None else durations, matrix, empty, "durations")
        if (lengths < 0).any():
            raise ValueError(f"durations must be 0 or more, but one is {lengths.min()}")
        return cls(
            n_actions=matrix.shape[0] // n_states,
            offsets=matrix.indptr,
            next_states=matrix.indices,
            probabilities=matrix.data,
            rewards=_per_outcome(R, matrix, empty, "R"),
            durations=lengths,
            start=start_distribution(start, n_states),
            empty=empty.reshape(n_states, -1) if empty.any() else None,
        )


def from_toolbox(*arrays: Any) -> tuple[Any, ...]:
    """
    Convert arrays from pymdptoolbox's layout: ``P, R = from_toolbox(P, R)``.

    :param arrays: Each is indexed ``[a][s, s']``, as an array or a list of matrices, dense or sparse. One with fewer
        axes, such as ``R[s, a]``, has the same layout here and is returned as it is.
    """
    return tuple(_by_action(each) if _lists_matrices(each) or np.ndim(each) == 3 else each for each in arrays)


def as_array(values: Any, name: str) -> Any:
    """
    Return ``values`` as one array, dense or sparse, with the state first.

    A list of matrices has one for each action or one for each state, whichever their shapes allow.

    :param values: A number, an array, nested lists of numbers or a list of matrices
    :param name: What the error messages call it
    """
    if not _lists_matrices(values):
        return values if sparse.issparse(values) else np.asarray(values, dtype=float)
    count, (n_rows, n_states) = len(values), _common_shape(values, name)
    if count == n_rows == n_states > 1:
        raise ValueError(
            f"The layout of {name} is ambiguous: {count} matrices of {count} × {count} may be one for each action "
            f"or one for each state. {_TOOLBOX_ADVICE}. For the layout [s][a, s'], pass numpy.stack({name}), or "
            f"scipy.sparse.vstack({name}) if they are sparse."
        )
    if n_rows == n_states:
        return _by_action(values)
    if count != n_states:
        raise ValueError(
            f"{name} lists {count} matrices of shape {(n_rows, n_states)}. The layout [a][s, s'] needs A of shape "
            "(S, S), and the layout [s][a, s'] needs S of shape (A, S)."
        )
    return _stacked(values)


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


def _lists_matrices(values: Any) -> bool:
    """Say whether this is a sequence of matrix objects. Nested lists of numbers are not."""
    is_list = isinstance(values, list | tuple) or (getattr(values, "dtype", None) == "O" and values.ndim == 1)
    return is_list and any(getattr(each, "ndim", None) == 2 for each in values)


def _common_shape(matrices: Any, name: str) -> tuple[int, ...]:
    shapes = sorted({np.shape(each) for each in matrices})
    if len(shapes) > 1:
        raise ValueError(f"The matrices of {name} must share one shape, but have {shapes[0]} and {shapes[1]}")
    return shapes[0]


def _stacked(matrices: Any) -> Any:
    """Join matrices along a new first axis, or one below another if any is sparse."""
    if any(map(sparse.issparse, matrices)):
        return sparse.vstack([sparse.csr_array(each, dtype=float) for each in matrices], format="csr")
    return np.array(list(matrices), dtype=float)


def _by_action(matrices: Any) -> Any:
    """Turn ``[a][s, s']`` into ``[s, a, s']``, or into a sparse matrix of shape (S·A, S)."""
    n_rows, n_states = _common_shape(matrices, "the layout [a][s, s']")
    if n_rows != n_states:
        raise ValueError(f"The layout [a][s, s'] needs a square matrix for each action, not {(n_rows, n_states)}")
    stack = _stacked(matrices)
    if sparse.issparse(stack):
        return stack[np.arange(stack.shape[0]).reshape(-1, n_states).T.ravel()]
    return stack.transpose(1, 0, 2)


def _transition_matrix(P: Any) -> tuple[sparse.csr_array, np.ndarray]:
    """Copy P to a sparse matrix of shape (S·A, S) whose rows sum to 1. Also flag the empty rows, now loops."""
    P = as_array(P, "P")
    shape = P.shape
    if len(shape) == 3 and shape[0] == shape[2] > 0:
        P = P.reshape((shape[0] * shape[1], shape[2]))
    if P.ndim != 2 or 0 in shape or P.shape[0] % P.shape[1]:
        raise ValueError(f"P must have shape (S, A, S), (S·A, S) or (S, S), not {shape}{_layout_hint(shape)}")
    matrix = sparse.csr_array(P, dtype=float, copy=True)
    matrix.sum_duplicates()
    matrix.eliminate_zeros()
    if not (matrix.data > 0).all():
        raise ValueError("P must hold probabilities, but has a negative or NaN entry")
    n_actions, empty = matrix.shape[0] // matrix.shape[1], np.diff(matrix.indptr) == 0
    if (stuck := empty.reshape(-1, n_actions).all(axis=1)).any():
        raise ValueError(f"P must sum to 1 over next states, but state {stuck.argmax()} has only empty rows")
    if (rows := np.flatnonzero(empty)).size:
        matrix = matrix + sparse.csr_array((np.ones(len(rows)), (rows, rows // n_actions)), matrix.shape)
    totals = matrix.sum(axis=1)
    worst = int(np.argmax(abs(totals - 1)))
    if abs(totals[worst] - 1) > SUM_TOLERANCE:
        state, action = divmod(worst, n_actions)
        raise ValueError(f"P must sum to 1 over next states, but state {state}, action {action} has {totals[worst]}")
    matrix.data /= np.repeat(totals, np.diff(matrix.indptr))
    return matrix, empty


def _per_outcome(given: Any, matrix: sparse.csr_array, empty: np.ndarray, name: str) -> np.ndarray:
    """Read a number, or an array indexed by s, by (s, a) or by (s, a, s'), at each stored entry of P."""
    if given is None:
        raise ValueError(f"{name} is missing")
    n_rows, n_states = matrix.shape
    n_actions = n_rows // n_states
    rows = np.repeat(np.arange(n_rows), np.diff(matrix.indptr))
    values = as_array(given, name)
    if values.shape in (matrix.shape, (n_states, n_actions, n_states)):
        values = values.reshape(matrix.shape)
        result = (sparse.csr_array(values) if sparse.issparse(values) else values)[rows, matrix.indices]
    elif _lists_matrices(given):
        raise ValueError(
            f"{name} lists {len(given)} matrices of shape {np.shape(given[0])}, but the layout [a][s, s'] needs "
            f"{n_actions} of shape {(n_states, n_states)}"
        )
    elif values.shape == (n_states, n_actions):
        result = (values.toarray() if sparse.issparse(values) else values).ravel()[rows]
    elif values.shape in ((), (n_states,)):
        result = np.broadcast_to(values, n_states)[rows // n_actions]
    else:
        raise ValueError(
            f"{name} must have shape {(n_states,)}, {(n_states, n_actions)}, {(n_states, n_actions, n_states)} "
            f"or {matrix.shape}, not {values.shape}{_layout_hint(values.shape)}"
        )
    result = np.where(empty[rows], 0.0, result)
    if not np.isfinite(result).all():
        raise ValueError(f"{name} must be finite, but has a NaN or infinite entry")
    return np.asarray(result, dtype=float)


def _layout_hint(shape: tuple[int, ...]) -> str:
    """Return the end of an error about a shape, which is advice if the shape could be (A, S, S)."""
    return f". {_TOOLBOX_ADVICE}" if len(shape) == 3 and shape[1] == shape[2] else ""
