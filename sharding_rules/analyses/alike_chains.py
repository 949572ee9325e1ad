"""Finds chains of ops that do the same to separate arrays, as an optimiser does to each weight."""

import collections
from collections.abc import Hashable, Iterator, Sequence
from typing import NamedTuple

from jax import lax
from jax.lax import linalg

from sharding_rules import avals, keys, private, registry
from sharding_rules.analyses.view import Atom, View
from sharding_rules.frontend import normal_form
from sharding_rules.private import ClosedJaxpr, core
from sharding_rules.rules import mapping
from sharding_rules.tracing import pins

HEAVY = (
    *(lax.dot_general_p, lax.scan_p, lax.while_p, lax.cond_p),
    *(linalg.cholesky_p, linalg.eig_p, linalg.eigh_p, linalg.lu_p, linalg.qr_p, linalg.svd_p),
    linalg.triangular_solve_p,
)
"""The ops from which a chain is looked for."""

DEEPEST = 16
"""Through how many ops values are compared, to show that they are equal."""

Link = tuple[core.JaxprEqn, ...]
"""The same op of each chain."""

Column = tuple[Atom, ...]
"""The same value of each chain."""


class Chains(NamedTuple):
    """Alike chains, of which none depends on another, even through other ops.

    Attributes:
        links: Their ops, in order.
        inputs: What they read that differs from chain to chain.
        common: What they all read, as the first chain has it.
    """

    links: list[Link]
    inputs: list[Column]
    common: list[Atom]


def of(view: View) -> list[Chains]:
    """Returns the sets of chains in a body. No op is in two of them."""
    if Chains not in view.memo:
        view.memo[Chains] = list(_Finder(view).found())
    return view.memo[Chains]


def operands(view: View, link: Link) -> list[Column]:
    """Returns what the ops of a link read, beyond any copies."""
    return list(zip(*(map(view.origin, eqn.invars) for eqn in link), strict=True))


def results(link: Link) -> list[Column]:
    return list(zip(*(eqn.outvars for eqn in link), strict=True))


def name(column: Column) -> Hashable:
    """Returns a key for a column, whose literals cannot be hashed."""
    return tuple(map(id, column))


def is_heavy(link: Link) -> bool:
    return link[0].primitive in HEAVY


class _Finder:
    def __init__(self, view: View) -> None:
        self._view = view
        self._taken: set[int] = set()
        self._signatures: dict[int, Hashable] = {}
        self._equal: dict[Hashable, bool] = {}

    def found(self) -> Iterator[Chains]:
        for seed in self._seeds():
            if not self._are_alike(seed):
                continue
            links = self._trimmed(self._grown(seed))
            heavy = list(filter(is_heavy, links))
            # For one product alone, the solver's own choices are as good as an owner.
            if len(heavy) == 1 and seed[0].primitive is lax.dot_general_p:
                continue
            links = self._without_cycles(self._with_makers(links))
            if any(map(is_heavy, links)):
                self._taken.update(id(eqn) for link in links for eqn in link)
                yield self._chains(links)

    def _seeds(self) -> list[Link]:
        """Alike heavy ops that have equally many such ops before them, and so are independent."""
        view = self._view
        by_types = collections.defaultdict(list)
        for eqn in view.ops(HEAVY):
            by_types[eqn.primitive, *map(_type, eqn.invars)].append(eqn)
        groups = [group for group in by_types.values() if len(group) > 1]
        if not groups:
            return []
        bits = {id(eqn): 1 << n for n, eqn in enumerate(view.ops(HEAVY))}
        before: dict[Atom, int] = {}  # for each value, the heavy ops that lead to it
        for eqn in view.body.eqns:
            mask = bits.get(id(eqn), 0)
            for atom in eqn.invars:
                mask |= before.get(atom, 0) if isinstance(atom, core.Var) else 0
            before.update(dict.fromkeys(eqn.outvars, mask))
        seeds = collections.defaultdict(list)
        for group in groups:
            alike = collections.defaultdict[Hashable, int](int)
            for eqn in group:
                alike[self._signature(eqn)] |= bits[id(eqn)]
            for eqn in (eqn for eqn in group if eqn.outvars):
                signature = self._signature(eqn)
                seeds[signature, (before[eqn.outvars[0]] & alike[signature]).bit_count()].append(
                    eqn
                )
        found = [tuple(seed) for seed in seeds.values() if len(seed) > 1]
        return sorted(found, key=lambda seed: view.position(seed[0]))

    def _grown(self, seed: Link) -> list[Link]:
        """A seed, and the alike ops that follow it."""
        links = [seed]
        used = set(map(id, seed))
        for link in links:
            for column in results(link):
                for reader, slot in self._view.readers(column[0]):
                    if reader is None or id(reader) in used:
                        continue
                    others = [self._reader_like(reader, slot, var, used) for var in column[1:]]
                    new = reader, *filter(None, others)
                    if len(new) == len(seed) and self._are_alike(new):
                        links.append(new)
                        used.update(map(id, new))
        return sorted(links, key=lambda link: self._view.position(link[0]))

    def _reader_like(
        self, model: core.JaxprEqn, slot: int, var: Atom, used: set[int]
    ) -> core.JaxprEqn | None:
        for reader, own_slot in self._view.readers(var):
            if reader and own_slot == slot and id(reader) not in used:
                if self._signature(reader) == self._signature(model):
                    return reader
        return None

    def _trimmed(self, links: Sequence[Link]) -> list[Link]:
        """Drops the ops after the last heavy one, unless they need nothing more to be stacked."""
        needed: set[Hashable] = set()
        leading = set()
        for link in reversed(links):
            if is_heavy(link) or not needed.isdisjoint(map(name, results(link))):
                leading.add(id(link))
                needed.update(map(name, operands(self._view, link)))
        kept = []
        for link in links:
            columns = operands(self._view, link)
            if id(link) in leading or all(name(c) in needed or self._is_common(c) for c in columns):
                kept.append(link)
                needed.update(map(name, results(link)))
        return kept

    def _with_makers(self, links: Sequence[Link]) -> list[Link]:
        """Adds the light ops before the chains that spare them an input, as a transpose does."""
        view = self._view
        links = list(links)
        used = {id(eqn) for link in links for eqn in link}
        read = {name(column) for link in links for column in operands(view, link)}
        for link in links:
            for column in operands(view, link):
                makers = tuple(filter(None, map(view.maker, column)))
                is_new = len(makers) == len(column) and used.isdisjoint(map(id, makers))
                if not is_new or self._is_common(column) or not self._are_alike(makers):
                    continue
                own = [c for c in operands(view, makers) if not self._is_common(c)]
                added = sum(c[0].aval.size for c in own if name(c) not in read)
                is_aligned = name(column) in map(name, results(makers))
                if is_aligned and not is_heavy(makers) and added <= column[0].aval.size:
                    links.append(makers)
                    used.update(map(id, makers))
                    read.update(map(name, own))
        return sorted(links, key=lambda link: view.position(link[0]))

    def _without_cycles(self, links: list[Link]) -> list[Link]:
        """Drops each link that reads what some op outside the chains makes of their results."""
        view = self._view
        while True:
            inside = {id(eqn) for link in links for eqn in link}
            later: set[Atom] = set()
            is_effect_later = False  # effects keep their order
            for eqn in view.body.eqns:
                variables = (atom for atom in eqn.invars if isinstance(atom, core.Var))
                is_later = id(eqn) in inside or not later.isdisjoint(variables)
                if private.has_side_effects(eqn):
                    is_later = is_effect_later = is_later or is_effect_later
                if is_later:
                    later.update(eqn.outvars)
            made = {name(column) for link in links for column in results(link)}
            kept = []
            for link in links:
                given = (x for c in operands(view, link) if name(c) not in made for x in c)
                if not any(isinstance(atom, core.Var) and atom in later for atom in given):
                    kept.append(link)
            if len(kept) == len(links):
                return links
            links = kept

    def _chains(self, links: list[Link]) -> Chains:
        made = {name(column) for link in links for column in results(link)}
        read = {name(c): c for link in links for c in operands(self._view, link)}
        given = [column for key, column in read.items() if key not in made]
        inputs = [column for column in given if not self._is_common(column)]
        return Chains(links, inputs, [column[0] for column in given if self._is_common(column)])

    def _are_alike(self, link: Link) -> bool:
        """Whether some ops can be one op under `vmap`."""
        view = self._view
        first = link[0]
        if len(set(map(id, link))) < len(link) or not self._taken.isdisjoint(map(id, link)):
            return False
        if any(self._signature(eqn) != self._signature(first) for eqn in link):
            return False
        if not all(map(view.may_rewrite, link)) or any(map(pins.is_pin, link)):
            return False
        if all(map(self._is_common, operands(view, link))) or not _can_map(view, first):
            return False
        # Under `vmap`, a cond whose predicate differs would run all its branches.
        return first.primitive is not lax.cond_p or self._is_common(operands(view, link)[0])

    def _is_common(self, column: Column, depth: int = 0) -> bool:
        """Whether some values are known to be equal."""
        if len(set(map(id, column))) == 1:
            return True
        if all(isinstance(atom, core.Literal) for atom in column):
            return len(set(map(_operand, column))) == 1
        key = name(column)
        if key not in self._equal:
            self._equal[key] = depth < DEEPEST and self._are_made_alike(column, depth)
        return self._equal[key]

    def _are_made_alike(self, column: Column, depth: int) -> bool:
        """Whether some values are the same result of alike ops, on values that are equal."""
        makers = tuple(filter(None, map(self._view.maker, column)))
        if len(makers) < len(column) or len({(op.primitive, len(op.invars)) for op in makers}) > 1:
            return False
        # Most columns lead back to different arguments, which is quicker to see than a signature.
        if not all(self._is_common(each, depth + 1) for each in operands(self._view, makers)):
            return False
        is_same_op = len(set(map(self._signature, makers))) == 1 and _can_map(self._view, makers[0])
        return is_same_op and name(column) in map(name, results(makers))

    def _signature(self, eqn: core.JaxprEqn) -> Hashable:
        """All that decides what an op computes, but for its variables and their shardings."""
        if id(eqn) not in self._signatures:
            params = avals.unrequested(eqn.params)
            if eqn.primitive is normal_form.alias_p:
                params = {}
            elif eqn.primitive is normal_form.constant_p:
                params = {"constant": id(params["constant"].value)}
            bodies = private.bodies(eqn) if registry.facts_of(eqn.primitive).control else []
            if bodies:
                params = private.with_bodies(params, {id(body): None for body in bodies})  # type: ignore[misc]
            given = tuple(map(_operand, eqn.invars))
            inside = tuple(map(self._of_body, bodies))
            self._signatures[id(eqn)] = eqn.primitive, given, keys.Params(params), inside, eqn.ctx
        return self._signatures[id(eqn)]

    def _of_body(self, jaxpr: ClosedJaxpr) -> Hashable:
        if id(jaxpr) not in self._signatures:
            body = private.opened(jaxpr)
            defined = [*body.constvars, *body.invars, *(v for op in body.eqns for v in op.outvars)]
            numbers = {id(var): number for number, var in enumerate(defined)}
            read = [*(atom for op in body.eqns for atom in op.invars), *body.outvars]
            wiring = tuple(numbers.get(id(atom), _operand(atom)) for atom in read)
            constants = tuple(map(id, getattr(jaxpr, "consts", ())))
            self._signatures[id(jaxpr)] = tuple(map(self._signature, body.eqns)), wiring, constants
        return self._signatures[id(jaxpr)]


def _type(atom: Atom) -> Hashable:
    return tuple(getattr(atom.aval, field, None) for field in ("shape", "dtype", "mat"))


def _operand(atom: Atom) -> Hashable:
    return _type(atom), keys.exact(atom.val) if isinstance(atom, core.Literal) else None


def _can_map(view: View, eqn: core.JaxprEqn) -> bool:
    """Whether `vmap` of an op gives each example the same values, for no more work."""
    if eqn.primitive is normal_form.constant_p:
        return True
    return mapping.is_mappable(eqn) and not any(map(mapping.wastes_work, view.bodies(eqn)))
