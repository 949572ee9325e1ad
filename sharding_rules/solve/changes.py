"""The changes that the solver proposes to an op's strategy."""

import enum
import itertools
from collections.abc import Iterable
from typing import NamedTuple

from sharding_rules.cost.model import CostModel
from sharding_rules.ir.mesh import Axes
from sharding_rules.ir.options import Options
from sharding_rules.ir.sharding import Sharding
from sharding_rules.ir.spans import Tiling
from sharding_rules.ir.strategy import Strategy


class Alignment(enum.Enum):
    """Where a dim lies among blocks that were cut for a dim of nearly its size."""

    OWN = "It is cut for its own size: evenly if it can be."
    CENTRE = "It lies in the middle, as the result of a VALID conv does."
    START = "It starts with the first block, as `x[:-1]` does."
    END = "It ends with the last block, as `x[1:]` does."


class Target(NamedTuple):
    """Where axes are to go in one op.

    Attributes:
        factor: The index of a factor.
        follower: That of the factor that takes the axes for which the first is too small, if any.
        extent: The size that the blocks are cut for, unless the alignment is OWN.
    """

    factor: int
    follower: int | None
    extent: int = 0
    alignment: Alignment = Alignment.OWN


class Changes:
    """The strategies that are one change away from `old`. Each is `old` if the op allows none."""

    def __init__(self, model: CostModel, options: Options, old: Strategy) -> None:
        assert old.choice
        self._model = model
        self._options = options
        self._old = old
        self._choice = old.choice

    def put(self, target: Target, axes: Axes) -> Strategy:
        """Moves `axes` onto a factor, as far as they fit there.

        Where the factor has size 1, as in a sum with `keepdims`, the op gives them up instead.
        """
        options = self._options
        base = self._without(axes)
        held = base.spec[target.factor]
        joined = tuple(axis for axis in options.grid.sizes if axis in held + axes) if held else axes
        for wanted in dict.fromkeys([joined, *(axes[:n] for n in range(len(axes), 0, -1))]):
            if new := self._with_axes(base, target, wanted):
                return new
        return self.cleared(axes) if options.sizes[target.factor] == 1 else self._old

    def cleared(self, axes: Axes) -> Strategy:
        """Has every device along `axes` do the same work."""
        return self._best(self._without(axes)) or self._old

    def deferred(self, axes: Axes) -> Strategy:
        """Works on partial sums along `axes`, which leaves their reduction for later."""
        old = self._old
        options = self._options
        if not options.limits.deferring or set(axes) <= set(old.results[0].partial):
            return old
        # An op that adds a reduction along them to an array keeps it, and takes the array partial.
        joined = {axis for step in itertools.chain(*old.operand_steps) for axis in step.axes}
        base = self._choice if joined.issuperset(axes) else self._without(axes)
        both = tuple(axis for axis in options.grid.sizes if axis in base.partial + axes)
        return self._best(base._replace(partial=both)) or old

    def matched(self, slot: int, sharding: Sharding) -> Strategy:
        """Shards an operand or a result as a neighbour has it. Results' slots follow operands'."""
        old = self._old
        if (old.operands + old.results)[slot].spec == sharding.spec or sharding.tilings:
            return old
        choice = self._without(sum(sharding.spec, ()))
        for factor, axes in zip(self._options.places[slot], sharding.spec, strict=True):
            if factor >= 0:
                choice = choice.with_dim(factor, axes)
        return self._best(choice) or old

    def varied(self, turns: int) -> Strategy:
        """Keeps the axes where they are, and takes the variant that is so many further on."""
        found = self._options.strategies(self._choice)
        index = [each.variant for each in found].index(self._old.variant)
        return found[(index + turns) % len(found)]

    def _best(self, choice: Sharding) -> Strategy | None:
        """The fastest variant under `choice`, if its partial results are reduced at once."""
        found = self._options.strategies(choice)
        return min(found, key=self._seconds) if len(found) > 1 else next(iter(found), None)

    def _seconds(self, strategy: Strategy) -> float:
        model = self._model
        options = self._options
        reductions = (
            model.reshard(
                options.grid, *tensor[:2], given, Sharding(given.spec, (), "sum", given.tilings)
            )
            for tensor, given in zip(options.results, strategy.results, strict=True)
        )
        return sum(model.op(options, strategy).seconds) + sum(sum(r.seconds) for r in reductions)

    def _with_axes(self, base: Sharding, target: Target, axes: Axes) -> Strategy | None:
        """The aligned split; or the leanest of an even one, one that spills over, and an uneven."""
        options = self._options
        index = target.factor
        size = options.sizes[index]
        count = options.grid.count(axes)
        tiling = _aligned(size, count, target)
        if tiling and (found := self._best(base.with_dim(index, axes, tiling))):
            return found
        choices = [base.with_dim(index, axes)]
        filling = [n for n in range(1, len(axes)) if options.grid.count(axes[:n]) == size]
        # The axes that fill the factor stay on it, and the rest spill over to the next.
        minor = options.minor_of(index)
        minor = target.follower if minor is None else minor
        if minor is not None:
            choices += [base.with_dim(index, axes[:n]).with_dim(minor, axes[n:]) for n in filling]
        # Under a kernel, an operand may not divide though the result does.
        if (size > 1 and size % count and not filling) or options.factors[index].kernel:
            choices.append(base.with_dim(index, axes, Tiling.compact(size, count)))
        if len(choices) == 1:
            return self._best(choices[0])
        possible: Iterable[Strategy] = filter(None, map(self._best, choices))
        return min(
            possible, key=lambda s: self._model.op(options, s).seconds.touching, default=None
        )

    def _without(self, axes: Axes) -> Sharding:
        """The choice without `axes`, nor any on a factor whose major one they have left."""
        options = self._options
        choice = self._choice
        for index, (held, tiling) in enumerate(choice.dims()):
            if held and not set(held).isdisjoint(axes):
                rest = tuple(axis for axis in choice.spec[index] if axis not in axes)
                if tiling and rest:  # the blocks that remain are whole runs of the old ones
                    step = tiling.step * options.grid.count(held) // options.grid.count(rest)
                    tiling = Tiling(tiling.start, step, tiling.length - tiling.step + step)
                choice = choice.with_dim(index, rest, tiling if rest else None)
                minor = options.minor_of(index)
                while minor is not None and choice.spec[minor]:
                    choice = choice.with_dim(minor, ())
                    minor = options.minor_of(minor)
        if choice.partial:
            return choice._replace(partial=tuple(a for a in choice.partial if a not in axes))
        return choice


def _aligned(size: int, count: int, target: Target) -> Tiling | None:
    """The tiling of a dim among blocks that are cut for another size, if that is what is wanted."""
    extent = target.extent
    step = target.extent // count
    if target.alignment is Alignment.OWN or extent == size or extent % count:
        return None
    if size > extent:  # the shards overlap
        return Tiling(0, step, step + size - extent)
    spare = {Alignment.START: 0, Alignment.CENTRE: (extent - size) // 2}
    return Tiling(-spare.get(target.alignment, extent - size), step, step)
