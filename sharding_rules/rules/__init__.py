"""The built-in rules, one file a family."""

from sharding_rules.rules import (
    contraction,
    conv,
    edges,
    elementwise,
    indexing,
    linalg,
    order,
    random,
    reduction,
    reshape,
    slicing,
    window,
)
from sharding_rules.rules.exempt import EXEMPT
from sharding_rules.rules.table import RULES

__all__ = [
    "EXEMPT",
    "RULES",
    "contraction",
    "conv",
    "edges",
    "elementwise",
    "indexing",
    "linalg",
    "order",
    "random",
    "reduction",
    "reshape",
    "slicing",
    "window",
]
