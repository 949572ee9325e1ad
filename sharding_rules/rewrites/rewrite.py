"""What a rewrite is: a name, what it matches, and what it builds."""

import dataclasses
import enum
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from sharding_rules.analyses.view import View
from sharding_rules.private import core
from sharding_rules.rewrites.edit import Edit


class Site(NamedTuple):
    """A place where a rewrite gives the same values.

    Attributes:
        build: Puts the new form in an edit of the body.
        summary: For a remedy, what it does there and how to write that by hand, in sentences.
    """

    build: Callable[[Edit], None]
    summary: str = ""


class Obstacle(NamedTuple):
    """A place where a rewrite might save much, but may not be applied.

    Attributes:
        reason: Why not, as a clause that a report puts after "because".
    """

    reason: str


Match = Site | Obstacle | None


class When(enum.Enum):
    """When the driver takes a rewrite at a site."""

    ALWAYS = "The new form costs no more, even if each op runs as it is typed."
    SOLVING = "The solver can always run it as cheaply, so it is taken with the solver's schedule."
    CHEAPER = "The program is solved with it and without, and the cheaper form stays."


@dataclasses.dataclass(frozen=True, eq=False)
class Rewrite:
    """Another form of some ops.

    Attributes:
        name: What reports call it.
        primitives: Those of the ops that `match` is asked about.
        match: From a body and one of its ops to a `Site`, an `Obstacle`, or None if the rewrite has
            nothing to do there. It is asked only about ops that the schedule is free with.
        when: When it is taken.
    """

    name: str
    primitives: Collection[core.Primitive]
    match: Callable[[View, core.JaxprEqn], Match]
    when: When = When.CHEAPER


class Dose(NamedTuple):
    """A rewrite that trades time for memory, at one strength.

    Attributes:
        name: What reports call it.
        match: As a `Rewrite`'s.
        sites: The ops to match, one after another, each as its primitive and its first result.
        freed: The bytes that it is expected to free at the peak.
        is_free: Whether it takes no time, and so comes before any other.
    """

    name: str
    match: Callable[[View, core.JaxprEqn], Match]
    sites: Sequence[tuple[core.Primitive, core.Var]]
    freed: float
    is_free: bool = False


Remedy = Callable[[float], Dose]
"""From some bytes to the mildest dose that frees them, or else the strongest."""
