"""The built-in rules, one file a family. Importing them enters them in the registry."""

from sharding_rules.rules import (
    contraction,
    conv,
    edges,
    elementwise,
    exempt,
    indexing,
    linalg,
    order,
    random,
    reduction,
    reshape,
    slicing,
    window,
)

__all__ = [
    "contraction",
    "conv",
    "edges",
    "elementwise",
    "exempt",
    "indexing",
    "linalg",
    "order",
    "random",
    "reduction",
    "reshape",
    "slicing",
    "window",
]
