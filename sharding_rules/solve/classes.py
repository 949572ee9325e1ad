"""Follows dims through a program. Those that ops relate form a class, such as the batch.

A class never holds two factors of one op. So the queries and the keys of an attention are two
classes, though both come from the sequence; such classes are siblings.
"""

import collections
import math
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import NamedTuple

from sharding_rules.ir.options import Options
from sharding_rules.solve.problem import Problem

Class = dict[int, int]
"""For each of some variables, the index of one of its factors."""


class Member(NamedTuple):
    """One factor of one variable.

    Attributes:
        extent: The size that its class's blocks are cut for there.
        follower: The factor, if any, that takes the axes for which this one is too small.
    """

    variable: int
    factor: int
    extent: int
    follower: int | None


def of(problem: Problem) -> list[Class]:
    """Returns the classes of a program."""
    return list(_classes(problem)[0].values())


def groups(problem: Problem) -> list[list[Member]]:
    """Returns sets of factors, at most one of each op, onto which axes are worth moving at once.

    Each is some classes that share no op, so their number does not grow with a model's depth.
    The ops that have none of those classes but a sibling of one join with that.
    """
    classes, siblings = _classes(problem)
    # A greedy colouring: each colour has the ops of its classes, and their numbers.
    colours: list[tuple[set[int], list[int]]] = []
    for number in sorted(classes, key=lambda number: -len(classes[number])):
        variables = classes[number].keys()
        colour = next((colour for colour in colours if colour[0].isdisjoint(variables)), None)
        if colour is None:
            colour = set(), []
            colours.append(colour)
        colour[0].update(variables)
        colour[1].append(number)
    followers = _followers(problem, classes)
    members = {
        number: list(_members(problem, held, followers.get(number, {})))
        for number, held in classes.items()
    }
    found = []
    for _, numbers in colours:
        related = sorted({other for number in numbers for other in siblings[number]})
        chosen: dict[int, Member] = {}
        for member in (member for number in numbers + related for member in members[number]):
            chosen.setdefault(member.variable, member)
        found.append([chosen[variable] for variable in sorted(chosen)])
    return found


def statistics(problem: Problem, group: Sequence[Member]) -> list[int]:
    """Returns the variables outside a group that work on what it is reduced to, such as a
    softmax's maximum.

    Unless those give up the group's axes in the same step, some decoders send all their attention
    scores through an all-to-all. Only reductions of one operand count: a dot's result is about as
    large as its operands.
    """
    factors = {member.variable: member.factor for member in group}
    sizes: dict[int, int] = {}
    found = []
    for variable, options in enumerate(problem.options):
        size = max((result.size for result in options.results), default=0)
        if variable in factors:
            is_reduced = factors[variable] not in chain(*options.places[len(options.operands) :])
            if is_reduced and len(options.operands) == 1:
                sizes[variable] = size
        elif options.is_free and options.results:
            read = [
                sizes[producer] for producer in problem.producers[variable] if producer in sizes
            ]
            if read and size <= max(read):
                sizes[variable] = size
                found.append(variable)
    return found


def _classes(problem: Problem) -> tuple[dict[int, Class], dict[int, set[int]]]:
    """Each class by a number, and each class's siblings."""
    firsts: list[int] = []
    classes: dict[int, Class] = {}
    for variable, options in enumerate(problem.options):
        firsts.append(len(classes))
        for factor in range(len(options.factors) if options.is_free else 0):
            classes[len(classes)] = {variable: factor}
    parents = list(range(len(classes)))

    def root(node: int) -> int:
        while parents[node] != node:
            parents[node] = parents[parents[node]]
            node = parents[node]
        return node

    refused = set()
    # The largest values go first, so that a class is cut where a reshard costs least.
    for _, *pair in sorted(_links(problem, firsts)):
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


def _links(problem: Problem, firsts: Sequence[int]) -> Iterator[tuple[int, int, int]]:
    """For each dim that passes between two ops: its value's size, negated, and both ends."""
    origins: dict[tuple[int, int, int], int] = {}
    for producer, result, users, _ in problem.edges:
        given = problem.options[producer]
        made = given.places[len(given.operands) + result] if given.is_free else ()
        for user, index in users:
            places = problem.options[user].places[index] if problem.options[user].is_free else ()
            for dim, end in ((d, firsts[user] + f) for d, f in enumerate(places) if f >= 0):
                # The consumers of a dim that no factor gives are linked to the first.
                start = firsts[producer] + made[dim] if made and made[dim] >= 0 else end
                start = origins.setdefault((producer, result, dim), start)
                yield -given.results[result].size, start, end


def _followers(problem: Problem, classes: dict[int, Class]) -> dict[int, Class]:
    """For each class, the smallest that follows it within a dim, as queries do their key head."""
    numbers = {place: number for number, held in classes.items() for place in held.items()}
    pairs = (
        (problem.options[variable].sizes[minor], number, numbers[variable, minor])
        for (variable, factor), number in numbers.items()
        if (minor := problem.options[variable].minor_of(factor)) is not None
    )
    return {number: classes[minor] for _, number, minor in sorted(pairs, reverse=True)}


def _read_sizes(options: Options, factor: int) -> Iterator[int]:
    """The sizes of the operands' dims that the windows of a factor lie on."""
    kernel = options.factors[factor].kernel
    if kernel and kernel.reach:
        for tensor, places in zip(options.operands, options.places, strict=False):
            yield from (n for n, place in zip(tensor.shape, places, strict=True) if place == factor)


def _members(problem: Problem, held: Class, follower: Class) -> Iterator[Member]:
    """A class's factors. One whose size is near a rounder size of the class is cut for that.

    Then every op of a stencil or of a VALID net has the same blocks, and only halos move. Pooling
    and upsampling scale a size by powers of two, so those multiples of a round size count too.
    Without this the benchmarks' heat equation receives three times the bytes.
    """
    sizes = {v: problem.options[v].sizes[factor] for v, factor in sorted(held.items())}
    devices = problem.graph.grid.devices
    anchors = list[int]()
    extents = {}
    # The roundest size may be only that of an operand, as before the first of some VALID convs.
    read = (n for v in sizes for n in _read_sizes(problem.options[v], held[v]))
    for size in sorted(
        dict.fromkeys([*sizes.values(), *read]), key=lambda n: -math.gcd(n, devices**2)
    ):
        scaled = (a * 2**k // 64 for a in anchors for k in range(13) if a * 2**k % 64 == 0)
        nearest = min(scaled, key=lambda extent: abs(extent - size), default=0)
        # Within an eighth, the padding costs less than to cut the blocks anew for each op.
        extents[size] = nearest if nearest and abs(nearest - size) <= max(size / 8, 1) else size
        if extents[size] != nearest:
            anchors.append(size)
    return (Member(v, held[v], extents[size], follower.get(v)) for v, size in sizes.items())
