"""Sharding rules for every JAX primitive on Explicit mesh axes.

Importing this package patches nothing in JAX; `import sharding_rules.install` turns it on.
Checks for rules and traffic budgets are in `sharding_rules.testing`.
"""

from sharding_rules import rules  # noqa: F401  It fills the registry.
from sharding_rules.backend.shardable import shardable
from sharding_rules.cost.links import Link, Torus
from sharding_rules.cost.machine import Machine
from sharding_rules.diagnostics.policy import ShardingTypeError
from sharding_rules.errors import (
    DoesNotFitError,
    GatherWarning,
    MemoryWarning,
    MissingRuleWarning,
    ScheduleError,
    ScheduleWarning,
    UnsupportedJaxError,
    UntestedJaxWarning,
)
from sharding_rules.hosts.batches import place_batch
from sharding_rules.hosts.meshes import make_mesh
from sharding_rules.hosts.sharding_plan import ShardingPlan
from sharding_rules.inference.plan import Plan, infer
from sharding_rules.ir.rule import Factor, Kernel, Kind, Rule, RuleError, parallel_dims
from sharding_rules.kernels.shards import Shards
from sharding_rules.registry import Entry, lookup, register
from sharding_rules.reports.explain import explain
from sharding_rules.reports.report import Report
from sharding_rules.reports.suggest import suggest
from sharding_rules.reports.suggestion import Suggestion
from sharding_rules.settings import mode
from sharding_rules.shim.switch import disable, enable, is_enabled

__all__ = [  # noqa: RUF022
    # Switching.
    "enable", "disable", "is_enabled", "mode", "Machine", "Link", "Torus",
    # Choosing shardings, and seeing what moves.
    "suggest", "Suggestion", "explain", "Report", "infer", "Plan",
    # From a plan to a job.
    "ShardingPlan", "make_mesh", "place_batch",
    # Rules of your own.
    "register", "lookup", "Entry", "shardable", "Rule", "Factor", "Kind", "parallel_dims",
    "Kernel", "Shards",
    # Errors and warnings.
    "ShardingTypeError", "RuleError", "UnsupportedJaxError", "DoesNotFitError", "ScheduleError",
    "GatherWarning", "MissingRuleWarning", "UntestedJaxWarning",
    "MemoryWarning", "ScheduleWarning",
]  # fmt: skip
