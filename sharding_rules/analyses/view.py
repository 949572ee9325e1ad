"""One body of a program in normal form, with who makes and who reads each of its values."""

import collections
import dataclasses
import enum
import functools
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from jax import lax
from jax.sharding import AbstractMesh

from sharding_rules import avals, private, registry
from sharding_rules.frontend import normal_form, op_options, sharing
from sharding_rules.frontend.options_cache import OptionsCache
from sharding_rules.frontend.structure import Solution
from sharding_rules.private import ClosedJaxpr, Value, core
from sharding_rules.tracing import pins

Atom = Any
"""A variable of a jaxpr, or a literal."""


class Reader(NamedTuple):
    """An op and the index of its operand; with no op, the index of one of the body's results."""

    eqn: core.JaxprEqn | None
    index: int  # type: ignore[assignment]


class Passed(enum.Enum):
    """How a region's argument relates to the operand that it is given."""

    WHOLE = "It is the operand."
    CARRY = "It is the operand on the first trip."
    ROW = "It is one row of the operand on each trip."


class Argument(NamedTuple):
    """An argument of a region, as `passed` from `operand`, which is a value of the outer view."""

    passed: Passed
    operand: Atom


@dataclasses.dataclass(eq=False)
class View:
    """A body, and the way out of it.

    Attributes:
        jaxpr: The body, with or without its constants.
        options: Those of the program, which has the mesh.
        solutions: The program's forms and schedules so far, if it has any.
        outer: The view of the body round it; None for the program's own.
        region: The loop, cond or call there that runs it.
        is_test: Whether it is the predicate of a `while_loop`.
    """

    jaxpr: ClosedJaxpr
    options: OptionsCache
    solutions: tuple[Solution, ...] = ()
    outer: "View | None" = None
    region: core.JaxprEqn | None = None
    is_test: bool = False

    def __post_init__(self) -> None:
        self.body = private.opened(self.jaxpr)
        self.memo: dict[object, Any] = {}  # for what analyses have found
        self._inner: dict[tuple[int, int], View] = {}

    def inner(self, region: core.JaxprEqn, jaxpr: ClosedJaxpr) -> "View":
        """Returns the view of a body that an op here runs. It works while this view lives."""
        key = id(region), id(jaxpr)
        if key not in self._inner:
            is_test = jaxpr is region.params.get("cond_jaxpr")
            outer = weakref.proxy(self)  # a cycle would keep the program's graphs alive
            self._inner[key] = View(jaxpr, self.options, self.solutions, outer, region, is_test)
        return self._inner[key]

    def of(self, jaxpr: ClosedJaxpr) -> "View":
        """Returns the view of a new form of this body."""
        view = dataclasses.replace(self, jaxpr=jaxpr)
        view.is_shared = self.is_shared
        return view

    def ops(self, primitives: Iterable[core.Primitive]) -> list[core.JaxprEqn]:
        """Returns this body's ops that have one of some primitives, in order."""
        places = [index for each in primitives for index in self._places.get(each, ())]
        return [self.body.eqns[index] for index in sorted(places)]

    def position(self, eqn: core.JaxprEqn) -> int:
        """Returns the index of one of this body's ops."""
        return self._positions[id(eqn)]

    @functools.cached_property
    def inner_regions(self) -> list[core.JaxprEqn]:
        """This body's loops, conds and calls whose bodies are in normal form."""
        runners = (each for each in self._places if registry.facts_of(each).control)
        return [eqn for eqn in self.ops(runners) if normal_form.is_region(eqn, self.options.mesh)]

    def bodies(self, eqn: core.JaxprEqn) -> list[ClosedJaxpr]:
        """Returns the bodies of one of this body's ops, if they are in normal form."""
        return self._bodies.get(id(eqn), [])

    @property
    def regions(self) -> tuple[core.JaxprEqn, ...]:
        """The ops round this body, innermost first."""
        return (self.region, *self.outer.regions) if self.outer and self.region else ()

    @functools.cached_property
    def is_shared(self) -> bool:
        """Whether several calls run this body, so that nothing is known of its arguments."""
        return self.outer is not None and id(self.body) in self._shared_bodies

    def origin(self, atom: Atom) -> Atom:
        """Returns the value that `atom` is a copy of, or else `atom`."""
        while isinstance(atom, core.Var) and atom in self._copies:
            atom = self._makers[atom].invars[0]
        return atom

    def maker(self, atom: Atom) -> core.JaxprEqn | None:
        """Returns the op that computes a value, beyond any copies; None if no op here does."""
        atom = self.origin(atom)
        return self._makers.get(atom) if isinstance(atom, core.Var) else None

    def direct_maker(self, var: core.Var) -> core.JaxprEqn | None:
        """Returns the op that gives a variable, even if that is a copy."""
        return self._makers.get(var)

    def direct_readers(self, var: core.Var) -> list[Reader]:
        """Returns what reads a variable, even if that is a copy."""
        return self._readers.get(var, [])

    def readers(self, var: Atom) -> Iterator[Reader]:
        """Gives what reads a variable, or any copy of it."""
        copies = [var]
        for copy in copies:
            for reader in self._readers.get(copy, ()):
                if reader.eqn and not self._copies.isdisjoint(reader.eqn.outvars):
                    copies += reader.eqn.outvars
                else:
                    yield reader

    def constant(self, atom: Atom) -> Value:
        """Returns the value of a literal or of a constant; None for anything else."""
        atom = self.origin(atom)
        if isinstance(atom, core.Literal):
            return atom.val
        maker = self._makers.get(atom)
        if maker and maker.primitive is normal_form.constant_p:
            return maker.params["constant"].value
        return self._constants.get(atom)

    def argument(self, atom: Atom) -> Argument | None:
        """Returns where a value comes from, if it is an argument of a region."""
        atom = self.origin(atom)
        return self._arguments.get(atom) if isinstance(atom, core.Var) else None

    def may_rewrite(self, eqn: core.JaxprEqn) -> bool:
        """Whether the schedule is free with an op, and no rule of a user's would be bypassed."""
        if registry.overrides_stock(eqn.primitive):
            return False
        is_placeable = self.options.may_place(eqn)
        return is_placeable and not any(map(self._is_unplaced, eqn.invars))

    def _is_unplaced(self, atom: Atom) -> bool:
        is_loose = isinstance(atom, core.Var) and op_options.has_no_mesh(atom.aval)
        return is_loose and atom in self._unplaced

    @functools.cached_property
    def _unplaced(self) -> set[core.Var]:
        """The values that come from a library's call, and whose sharding only XLA knows."""
        found = set()
        for var, argument in self._arguments.items():
            if self.outer and self.outer._is_unplaced(argument.operand):
                found.add(var)
        for eqn in self.body.eqns:
            loose = [var for var in eqn.outvars if op_options.has_no_mesh(var.aval)]
            if not loose:
                continue
            takes_sharded = _is_opaque(eqn, self.options.mesh) and avals.explicit_mesh(
                avals.of_equation(eqn)[0]
            )
            if takes_sharded or any(x in found for x in eqn.invars if isinstance(x, core.Var)):
                found.update(loose)
        return found

    @functools.cached_property
    def _shared_bodies(self) -> set[int]:
        return self.outer._shared_bodies if self.outer else sharing.shared(self.jaxpr)

    @functools.cached_property
    def _bodies(self) -> dict[int, list[ClosedJaxpr]]:
        return {id(eqn): private.bodies(eqn) for eqn in self.inner_regions}

    @functools.cached_property
    def _places(self) -> dict[core.Primitive, list[int]]:
        found = collections.defaultdict(list)
        for index, eqn in enumerate(self.body.eqns):
            found[eqn.primitive].append(index)
        return found

    @functools.cached_property
    def _positions(self) -> dict[int, int]:
        return {id(eqn): index for index, eqn in enumerate(self.body.eqns)}

    @functools.cached_property
    def _constants(self) -> dict[core.Var, Value]:
        return private.constants(self.jaxpr)

    @functools.cached_property
    def _makers(self) -> dict[core.Var, core.JaxprEqn]:
        return {var: eqn for eqn in self.body.eqns for var in eqn.outvars}

    @functools.cached_property
    def _copies(self) -> set[core.Var]:
        """The variables that are copies of others."""
        moves = (each for each in self._places if _may_copy(each))
        return {eqn.outvars[0] for eqn in self.ops(moves) if eqn.outvars and is_copy(eqn)}

    @functools.cached_property
    def _readers(self) -> dict[core.Var, list[Reader]]:
        found = collections.defaultdict(list)
        for eqn in (*self.body.eqns, None):
            for index, atom in enumerate(eqn.invars if eqn else self.body.outvars):
                if isinstance(atom, core.Var):
                    found[atom].append(Reader(eqn, index))
        return found

    @functools.cached_property
    def _arguments(self) -> dict[core.Var, Argument]:
        if self.region is None or self.is_shared:
            return {}
        operands = self.region.invars
        given = (Argument(how, operands[index]) for how, index in passed(self.region, self.is_test))
        return dict(zip(self.body.invars, given, strict=True))


def is_copy(eqn: core.JaxprEqn) -> bool:
    """Whether an op only gives its operand another sharding or weak type, and is no pin."""
    if eqn.primitive is normal_form.alias_p:
        return True
    if eqn.primitive is lax.convert_element_type_p:
        (before,), (after,) = avals.of_equation(eqn)
        return before.dtype == after.dtype and _is_plain_move(eqn)
    only_moves = registry.facts_of(eqn.primitive).only_moves
    return only_moves and _is_plain_move(eqn) and not pins.is_pin(eqn)


def _may_copy(primitive: core.Primitive) -> bool:
    is_cast = primitive in (normal_form.alias_p, lax.convert_element_type_p)
    return is_cast or registry.facts_of(primitive).only_moves


def _is_opaque(eqn: core.JaxprEqn, mesh: AbstractMesh) -> bool:
    """Whether an op has no rule, or is a region that holds one such."""
    if normal_form.is_region(eqn, mesh):
        inside = (op for body in private.bodies(eqn) for op in private.opened(body).eqns)
        return any(_is_opaque(op, mesh) for op in inside)
    is_constant = eqn.primitive is normal_form.constant_p
    return not (registry.rule_of(eqn.primitive) or is_copy(eqn) or is_constant)


def _is_plain_move(eqn: core.JaxprEqn) -> bool:
    """Whether an op stays on its mesh and in its memory space, with no partial sum."""
    (before,), (after,) = avals.of_equation(eqn)
    if registry.overrides_stock(eqn.primitive) or before.memory_space != after.memory_space:
        return False
    if avals.is_tagged(before.sharding) or avals.is_tagged(after.sharding):
        return False
    return before.sharding.mesh.empty or before.sharding.mesh == after.sharding.mesh


def passed(region: core.JaxprEqn, is_test: bool) -> list[tuple[Passed, int]]:
    """For each argument of one of a region's bodies, returns how it comes from which operand."""
    params = region.params
    whole = list(range(len(region.invars)))
    carry: list[int] = []
    rows: list[int] = []
    match registry.facts_of(region.primitive).control:
        case "scan":
            whole, carry, rows = private.util.split_list(whole, private.scan_counts(params))
        case "while":
            counts = params["cond_nconsts"], params["body_nconsts"]
            tested, stepped, carry = private.util.split_list(whole, counts)
            whole = tested if is_test else stepped
        case "cond":
            whole = whole[1:]
    groups = zip(Passed, (whole, carry, rows), strict=True)
    return [(how, index) for how, indices in groups for index in indices]
