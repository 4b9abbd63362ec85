"""Linear systems of Markov chains, solved in a way that suits the chain's graph."""

from collections.abc import Callable

import numpy as np
from scipy import linalg, sparse
from scipy.sparse import csgraph
from scipy.sparse import linalg as sparse_linalg

#: Up to this many states, dense algebra beats sparse.
DENSE_STATES = 300
#: A graph with no wider separator than this has sparse LU factors: a plane grid does, a random graph does not.
MAX_BANDWIDTH = 1000
#: Every caller corrects its answer by its own residual, so an iterative solve need only gain this factor.
KRYLOV_TOLERANCE = 1e-5

Operator = Callable[[np.ndarray], np.ndarray]


class ConvergenceError(RuntimeError):
    """The answer could not be computed to its stated accuracy."""


def block_means(values: np.ndarray, blocks: np.ndarray) -> np.ndarray:
    """Return, for each state, the mean of ``values`` over the states with the same label in ``blocks``."""
    return np.bincount(blocks, values)[blocks] / np.bincount(blocks)[blocks]


def solve_linear(
    chain: sparse.sparray,
    leak: np.ndarray | float,
    rhs: np.ndarray,
    blocks: np.ndarray | None = None,
    column: np.ndarray | float = 1.0,
) -> np.ndarray:
    """
    Approximately solve (1 + leak) x − chain x + column · block_means(x) = rhs.

    The last term removes the singularity that a closed class has at zero leak.

    :param chain: A substochastic matrix or its transpose, with no entry between blocks
    :param leak: Addition to the diagonal, enough to make the matrix invertible without the last term
    :param rhs: The right-hand side
    :param blocks: A label for each state, or None to leave out the last term
    :param column: Factor of the last term
    """
    diagonal = 1 + np.broadcast_to(leak, rhs.shape)

    def deflated(inverse: Operator) -> Operator:
        """Add the last term to an inverse, by the Sherman–Morrison formula for each block."""
        if blocks is None:
            return inverse
        response = inverse(column * np.ones_like(rhs))
        response /= 1 + block_means(response, blocks)
        return lambda b: (x := inverse(b)) - response * block_means(x, blocks)

    if len(rhs) <= DENSE_STATES:
        factors = linalg.lu_factor(np.diag(diagonal) - chain.toarray(), check_finite=False)
        return deflated(lambda b: linalg.lu_solve(factors, b, check_finite=False))(rhs)

    def apply(x: np.ndarray) -> np.ndarray:
        return diagonal * x - chain @ x + (0 if blocks is None else column * block_means(x, blocks))

    # A chain that mixes fast needs few Krylov steps. One that mixes slowly usually has small separators.
    x, converged = _gmres(apply, rhs, restart=30, cycles=1)
    if converged:
        return x
    if _bandwidth(chain) <= MAX_BANDWIDTH:
        return deflated(_sparse_inverse(chain, diagonal))(rhs)
    precondition = deflated(_sparse_inverse(_likeliest_moves(chain), diagonal - chain.diagonal()))
    return precondition(_gmres(lambda y: apply(precondition(y)), rhs, restart=100, cycles=10)[0])


def _gmres(apply: Operator, rhs: np.ndarray, restart: int, cycles: int) -> tuple[np.ndarray, bool]:
    operator = sparse_linalg.LinearOperator((len(rhs), len(rhs)), apply, dtype=float)
    x, info = sparse_linalg.gmres(operator, rhs, rtol=KRYLOV_TOLERANCE, atol=0, restart=restart, maxiter=cycles)
    return x, info == 0


def _sparse_inverse(chain: sparse.sparray, diagonal: np.ndarray) -> Operator:
    matrix = sparse.csc_matrix(sparse.diags_array(diagonal) - chain)
    matrix.indices, matrix.indptr = matrix.indices.astype(np.intc), matrix.indptr.astype(np.intc)
    # The matrix is diagonally dominant, so it needs no pivoting, which would add fill.
    return sparse_linalg.splu(matrix, diag_pivot_thresh=0).solve


def _bandwidth(chain: sparse.sparray) -> int:
    """Bound the size of the graph's separators. Hubs, such as a state to restart from, are counted apart."""
    graph = sparse.csr_array(chain + chain.T)
    ordinary = np.flatnonzero(np.diff(graph.indptr) <= 10 * np.sqrt(graph.shape[0]))
    n_hubs = graph.shape[0] - len(ordinary)
    if n_hubs > MAX_BANDWIDTH or len(ordinary) == 0:
        return n_hubs
    graph = graph[ordinary][:, ordinary]
    position = np.argsort(csgraph.reverse_cuthill_mckee(graph, symmetric_mode=True))
    rows, columns = graph.nonzero()
    return n_hubs + int(abs(position[rows] - position[columns]).max(initial=0))


def _likeliest_moves(chain: sparse.sparray) -> sparse.csr_array:
    """Keep each row's largest entry off the diagonal. That leaves trees and cycles, which factorise without fill."""
    moves = sparse.coo_array(chain - sparse.diags_array(chain.diagonal()))
    order = np.lexsort((-moves.data, moves.row))
    best = order[np.unique(moves.row[order], return_index=True)[1]]
    return sparse.csr_array((moves.data[best], (moves.row[best], moves.col[best])), shape=chain.shape)
