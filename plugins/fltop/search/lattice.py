"""Backward pruning of a lattice, for n-best lists and for the graph search's lattices.

Back-pointers whose merges record their alternatives are a lattice. An entry's path cost is how far
the best complete path through it scores below the best path, in nats (Kaldi's `extra_cost` of a
token). One backward pass of `propagate_path_cost` finds all path costs. The graph search offsets
them by minus its output beam, so that an entry is within that beam if its cost is not positive.
"""

from typing import Any

import numpy as np

from fltop.runtime.jit import allocating_kernel, inline, kernel
from fltop.search.backpointers import BACKPOINTER, MERGE, NO_ID
from fltop.search.beam import Beam


@inline
def propagate_path_cost(path_costs: np.ndarray, entry: Any, cost: float) -> float:
    """Relax the `path_costs` of the parent and the alternative of `entry`, which has `cost`.

    Return the cost through the alternative, or +inf if `entry` is not a merge.
    """
    # Branch-free, because merges are unpredictable. Other entries relax the root with +inf.
    is_merge = entry.token == MERGE
    parent, alternative = np.uint64(entry.parent), np.uint64(entry.alternative * is_merge)
    alternative_cost = cost + (entry.extra_cost if is_merge else np.inf)
    path_costs[parent] = min(path_costs[parent], cost)
    path_costs[alternative] = min(path_costs[alternative], alternative_cost)
    return alternative_cost


@allocating_kernel
def compute_path_costs(
    final_candidates: np.ndarray, backpointers: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each entry's path cost (+inf if on no path), and those of reachable alternatives."""
    path_costs, alternative_costs = np.full(len(backpointers), np.inf), np.empty(len(backpointers))
    best_score, count = -np.inf, 0
    for candidate in final_candidates:
        best_score = max(best_score, candidate.score)
    for candidate in final_candidates:
        cost = best_score - candidate.score
        path_costs[candidate.backpointer] = min(path_costs[candidate.backpointer], cost)
    for index in range(len(backpointers) - 1, 0, -1):
        entry, cost = backpointers[np.uint64(index)], path_costs[np.uint64(index)]
        alternative_costs[np.uint64(count)] = cost = propagate_path_cost(path_costs, entry, cost)
        count += cost < np.inf
    return path_costs, alternative_costs[:count]


@allocating_kernel
def prune_lattice(
    backpointers: np.ndarray, path_costs: np.ndarray, lattice_beam: float
) -> tuple[np.ndarray, np.ndarray]:
    """Copy the entries and alternatives with a path cost below `lattice_beam`.

    Return the copy, and the index in it of each of those entries.
    """
    kept_indices, count = np.flatnonzero(path_costs < lattice_beam), 0
    lattice = np.empty(len(kept_indices), BACKPOINTER)
    new_indices = np.empty(len(backpointers), np.int32)
    for index in kept_indices:
        old, new = backpointers[index], lattice[count]
        parent = new_indices[old.parent] if index else NO_ID
        if old.token == MERGE and path_costs[index] + old.extra_cost >= lattice_beam:
            new_indices[index] = parent
        else:
            new.parent, new.token, new.word = parent, old.token, old.word
            new.frame = new_indices[old.alternative] if old.token == MERGE else old.frame
            new_indices[index], count = count, count + 1
    return lattice[:count], new_indices


@kernel
def unlink_alternatives(backpointers: np.ndarray, path_costs: np.ndarray) -> None:
    """Propagate `path_costs` backward, and unlink each alternative whose cost is positive."""
    for index in range(len(path_costs) - 1, 0, -1):
        entry, cost = backpointers[index], path_costs[index]
        if cost <= 0 and propagate_path_cost(path_costs, entry, cost) > 0 and entry.token == MERGE:
            entry.alternative = 0


def get_lattice(beam: Beam) -> tuple[np.ndarray, np.ndarray]:
    """Return views of the final candidates and the back-pointers of a finalized search."""
    state = beam.state[0]
    return beam.candidates[: state["candidate_count"]], beam.backpointers[
        : state["backpointer_count"]
    ]


def merge_lattices(
    candidates: np.ndarray,
    backpointers: np.ndarray,
    other_candidates: np.ndarray,
    other_backpointers: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Add the other lattice, which must have no MERGE entries, if its best path is better."""
    if other_candidates["score"].max() <= candidates["score"].max():
        return candidates, backpointers
    # As bytes, since NumPy cannot concatenate records with overlapping fields.
    merged_candidates, merged_backpointers = (
        np.append(first.view(np.uint8), second.view(np.uint8)).view(first.dtype)
        for first, second in ((candidates, other_candidates), (backpointers, other_backpointers))
    )
    merged_candidates["backpointer"][len(candidates) :] += len(backpointers)
    parents = merged_backpointers["parent"][len(backpointers) :]
    parents[:] = np.where(parents > 0, parents + len(backpointers), 0)  # They share the root.
    return merged_candidates, merged_backpointers
