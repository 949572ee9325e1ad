"""Minimises a sum of costs over binary variables, as a minimum cut."""

from typing import NamedTuple

import numpy as np
import scipy  # It loads `sparse` on first use, which takes longer than importing all of ours.

_LARGEST = 2**29
"""SciPy's flows are 32-bit integers."""


class Pairs(NamedTuple):
    """Costs that are paid where the variable `ones` is 1 and the variable `zeros` is 0."""

    ones: np.ndarray
    zeros: np.ndarray
    costs: np.ndarray


def minimise(gains: np.ndarray, pairs: Pairs) -> np.ndarray:
    """The variables that are 1 in the best assignment with the fewest ones.

    Args:
        gains: What each variable saves by being 1. It may be negative.
        pairs: Costs that are zero or more, and may be infinite.
    """
    count = len(gains)
    most = gains[gains > 0].sum()
    if not most > 0:
        return np.zeros(count, bool)
    # No cut is worth more than all the gains, so any cost beyond them is as good as infinite.
    scale = _LARGEST / 2 / most
    source = count
    sink = count + 1
    good = np.flatnonzero(gains > 0)
    bad = np.flatnonzero(gains < 0)
    tails = np.concatenate([np.full(len(good), source), bad, pairs.ones])
    heads = np.concatenate([good, np.full(len(bad), sink), pairs.zeros])
    costs = np.concatenate([gains[good], -gains[bad], pairs.costs])
    ends = tails.astype(np.int32), heads.astype(np.int32)  # SciPy 1.14 takes no other indices
    capacity = scipy.sparse.csr_array((np.minimum(costs, 2 * most) * scale, ends), (count + 2,) * 2)
    capacity.data = np.minimum(np.rint(capacity.data), _LARGEST).astype(np.int32)
    csgraph = scipy.sparse.csgraph
    found = csgraph.maximum_flow(capacity, source, sink)
    own = slice(*capacity.indptr[source : source + 2])
    if found.flow_value == capacity.data[own].sum():  # every gain is offset, as it usually is
        return np.zeros(count, bool)
    residual = capacity - found.flow  # it stores no zeros
    reached = np.zeros(count + 2, bool)
    reached[csgraph.breadth_first_order(residual, source, return_predecessors=False)] = True
    return reached[:count]
