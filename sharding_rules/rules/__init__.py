"""The built-in rules, one file a family. Importing them enters them in the registry."""

from sharding_rules.rules import (  # noqa: F401
    attention,
    contraction,
    conv,
    edges,
    elementwise,
    exempt,
    indexing,
    linalg,
    order,
    pallas,
    partitioned,
    random,
    reduction,
    reshape,
    slicing,
    window,
)
