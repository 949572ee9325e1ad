"""Follows dims through a program. Those that ops relate form a class, such as the batch.

A class never holds two factors of one op. So the queries and the keys of an attention are two
classes, though both come from the sequence; such classes are siblings.
"""

import collections
import math
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from sharding_rules.scheduling.candidates import Options
from sharding_rules.scheduling.graph import Graph


class Member(NamedTuple):
    """One factor of one op.

    Attributes:
        extent: The size that its class's blocks are cut for there.
        follower: The op's factor, if any, that takes the axes for which this one is too small.
    """

    op: int
    factor: int
    extent: int
    follower: int | None


def groups(graph: Graph) -> list[list[Member]]:
    """Sets of factors, at most one of each op, onto which axes are worth moving all at once.

    Each is some classes that share no op, so their number does not grow with a model's depth.
    The ops that have none of those classes but a sibling of one join with that.
    """
    classes, siblings = _classes(graph)
    colours: list[tuple[set[int], list[int]]] = []
    for number in sorted(classes, key=lambda number: -len(classes[number])):
        ops = classes[number].keys()
        colour = next((colour for colour in colours if colour[0].isdisjoint(ops)), None)
        if colour is None:
            colours.append(colour := (set(), []))
        colour[0].update(ops)
        colour[1].append(number)
    followers = _followers(graph, classes)
    members = {
        number: list(_members(graph, held, followers.get(number, {})))
        for number, held in classes.items()
    }
    found = []
    for _, numbers in colours:
        related = sorted({other for number in numbers for other in siblings[number]})
        chosen: dict[int, Member] = {}
        for member in (member for number in numbers + related for member in members[number]):
            chosen.setdefault(member.op, member)
        found.append([chosen[op] for op in sorted(chosen)])
    return found


def statistics(graph: Graph, group: Sequence[Member]) -> list[int]:
    """The ops outside a group that work on what it is reduced to, such as a softmax's maximum.

    Only reductions of one operand count: a dot's result is about as large as its operands.
    """
    factors = {member.op: member.factor for member in group}
    sizes: dict[int, int] = {}
    found = []
    for number, op in enumerate(graph.ops):
        results = {value: math.prod(graph.values[value].shape) for value in op.results}
        if number in factors:
            is_reduced = factors[number] not in chain(*op.options.places[len(op.operands) :])
            if is_reduced and len(op.operands) == 1:
                sizes |= results
        elif op.options.is_free and results:
            read = [sizes[use.value] for use in op.operands if use and use.value in sizes]
            if read and max(results.values()) <= max(read):
                sizes |= results
                found.append(number)
    return found


def _classes(graph: Graph) -> tuple[dict[int, dict[int, int]], dict[int, set[int]]]:
    """Each class as a map from its ops to their factors, and each class's siblings."""
    firsts: list[int] = []
    classes: dict[int, dict[int, int]] = {}
    for number, op in enumerate(graph.ops):
        firsts.append(len(classes))
        for factor in range(len(op.options.factors) if op.options.is_free else 0):
            classes[len(classes)] = {number: factor}
    parents = list(range(len(classes)))

    def root(node: int) -> int:
        while parents[node] != node:
            parents[node] = node = parents[parents[node]]
        return node

    refused = set()
    # The largest values go first, so that a class is cut where a move costs least.
    for _, *pair in sorted(_links(graph, firsts)):
        small, large = sorted(map(root, pair), key=lambda number: (len(classes[number]), number))
        if small == large or (small, large) in refused:
            continue
        if classes[large].keys().isdisjoint(classes[small].keys()):
            classes[large].update(classes.pop(small))
            parents[small] = large
        else:
            refused.add((small, large))
    siblings = collections.defaultdict(set)
    for first, second in ((root(a), root(b)) for a, b in refused):
        siblings[first].add(second)
        siblings[second].add(first)
    return classes, siblings


def _links(graph: Graph, firsts: Sequence[int]) -> Iterator[tuple[int, int, int]]:
    """For each dim that passes between two ops: its value's size, negated, and both ends."""
    makers: dict[tuple[int, int], int] = {}
    for number, op in enumerate(graph.ops):
        if op.options.is_free:
            for value, places in zip(
                op.results, op.options.places[len(op.operands) :], strict=True
            ):
                makers |= {(value, d): firsts[number] + f for d, f in enumerate(places) if f >= 0}
    for number, op in enumerate(graph.ops):
        for use, places in zip(op.operands, op.options.places, strict=False):
            for dim, factor in enumerate(places if use and op.options.is_free else ()):
                if use and factor >= 0:
                    # The consumers of a value that no free op gives are linked to the first.
                    other = makers.setdefault((use.value, dim), firsts[number] + factor)
                    yield -math.prod(graph.values[use.value].shape), other, firsts[number] + factor


def _followers(graph: Graph, classes: dict[int, dict[int, int]]) -> dict[int, dict[int, int]]:
    """For each class, the smallest that follows it within a dim, as queries do their key head."""
    numbers = {place: number for number, held in classes.items() for place in held.items()}
    pairs = (
        (graph.ops[op].options.sizes[minor], number, numbers[op, minor])
        for (op, factor), number in numbers.items()
        if (minor := graph.ops[op].options.minor_of(factor)) is not None
    )
    return {number: classes[minor] for _, number, minor in sorted(pairs, reverse=True)}


def _read_sizes(options: Options, factor: int) -> Iterator[int]:
    """The sizes of the operands' dims that the windows of a factor lie on."""
    if (kernel := options.factors[factor].kernel) and kernel.reach:
        for layout, places in zip(options.operands, options.places, strict=False):
            yield from (n for n, place in zip(layout.shape, places, strict=True) if place == factor)


def _members(graph: Graph, held: dict[int, int], follower: dict[int, int]) -> Iterator[Member]:
    """A class's factors. One whose size is near a rounder size of the class is cut for that."""
    sizes = {op: graph.ops[op].options.sizes[factor] for op, factor in sorted(held.items())}
    devices, anchors, extents = graph.grid.devices, list[int](), {}
    # The roundest size may be only that of an operand, as before the first of some VALID convs.
    read = (n for op in sizes for n in _read_sizes(graph.ops[op].options, held[op]))
    for size in sorted(
        dict.fromkeys([*sizes.values(), *read]), key=lambda n: -math.gcd(n, devices**2)
    ):
        scaled = (a * 2**k // 64 for a in anchors for k in range(13) if a * 2**k % 64 == 0)
        nearest = min(scaled, key=lambda extent: abs(extent - size), default=0)
        extents[size] = nearest if nearest and abs(nearest - size) <= max(size / 8, 1) else size
        if extents[size] != nearest:
            anchors.append(size)
    return (Member(op, held[op], extents[size], follower.get(op)) for op, size in sizes.items())
