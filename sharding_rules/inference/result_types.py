"""The sharding of results that neither stock JAX nor the caller has typed.

A result dim takes the axes of the operand dim that it comes from, if they divide it. Any
other axis stays where the op was computed, or else moves to the outermost dim that it
divides. It is dropped instead if the op reduces it away, the result is no larger than a
shard of the input, or nothing divides.
"""

from sharding_rules.ir.mesh import Axes, Spec, agree, placed, rehomed, with_dim
from sharding_rules.ir.resharding import ALL_REDUCE
from sharding_rules.ir.rule import Factor, Kind
from sharding_rules.ir.variant import Assignment, Constraints, Variant


class ResultTypes:
    """Gives the result specs that go with each way of computing a variant."""

    def __init__(self, variant: Variant) -> None:
        self._problem = variant
        loose = variant.grid.splitting(
            tuple(a for a in variant.axes if not _is_reduced(variant, a))
        )
        staying = [
            [axis for axis in loose if tensor.size > _largest_shard(variant, axis)]
            for tensor in variant.results
        ]
        forwarded = _forwarded(variant, inherit=any(staying))
        self._settled = [tensor.spec_under(forwarded) for tensor in variant.results]
        self._waiting = [
            [axis for axis in axes if axis not in sum(spec, ())]
            for axes, spec in zip(staying, self._settled, strict=True)
        ]

    def specs(self, computed: list[Spec]) -> list[Spec]:
        """The results' specs, if the op leaves them sharded as in `computed`."""
        grid = self._problem.grid
        specs = []
        for index, tensor in enumerate(self._problem.results):
            if (like := self._problem.rule.like.get(index)) is not None:
                specs.append(self._problem.operands[like].sharding.spec)
                continue
            shape = tensor.shape
            spec = self._settled[index]
            waiting = list(self._waiting[index])
            for axis, dim in placed(computed[index]) if waiting else ():
                if axis in waiting and shape[dim] % grid.count((*spec[dim], axis)) == 0:
                    spec = with_dim(spec, dim, (*spec[dim], axis))
                    waiting.remove(axis)
            for axis in waiting:
                spec = rehomed(grid, shape, spec, axis)
            specs.append(spec)
        return specs


def _forwarded(variant: Variant, inherit: bool) -> Assignment:
    """The axes that keep their factor: the leader's, and those that no operand disputes."""
    constraints = Constraints(variant.grid)
    for tensor in variant.results:
        constraints.add(tensor, empty_fits=True)
    preferences = [
        {f: a for f, a in preference.items() if f in constraints.limits}
        for preference in variant.preferences
    ]
    claims = [claim for preference in preferences for claim in preference.items()]
    order = [] if variant.rule.leader is None else [preferences[variant.rule.leader]]
    order += [dict([claim]) for claim in claims if all(_agree(claim, other) for other in claims)]
    if inherit:
        for factor, successor in variant.rule.successors.items():
            order += [
                {successor: preference[factor]}
                for preference in variant.preferences
                if factor in preference
            ]
    return constraints.merged({}, order)


def _agree(claim: tuple[Factor, Axes], other: tuple[Factor, Axes]) -> bool:
    if claim[0] is other[0]:
        return agree(claim[1], other[1])
    return set(claim[1]).isdisjoint(other[1])


def _is_reduced(variant: Variant, axis: str) -> bool:
    """Whether every operand that carries `axis` has it on a dim that the op sums away."""
    return all(
        any(map(_is_summed, tensor.dims[dim]))
        for tensor in variant.operands
        for dim, axes in enumerate(tensor.sharding.spec)
        if axis in axes
    )


def _is_summed(factor: Factor) -> bool:
    kernel = factor.kernel
    return kernel.collective == ALL_REDUCE if kernel else factor.kind is Kind.REDUCTION


def _largest_shard(variant: Variant, axis: str) -> int:
    """The elements on one device of the largest operand that carries `axis`."""
    specs = ((tensor.size, tensor.sharding.spec) for tensor in variant.operands)
    return max(size // variant.grid.shards(spec) for size, spec in specs if axis in sum(spec, ()))
