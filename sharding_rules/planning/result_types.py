"""The sharding of results that neither stock JAX nor the caller has typed.

A result dim takes the axes of the operand dim that it comes from, if they divide it. Any
other axis stays where the op was computed, or else moves to the outermost dim that it
divides. It is dropped instead if the op reduces it away, the result is no larger than a
shard of the input, or nothing divides.
"""

from sharding_rules.planning.factors import Factor, Kind
from sharding_rules.planning.layout import Axes, Spec, agree, placed, rehomed, with_dim
from sharding_rules.planning.problem import Assignment, Constraints, Problem


class ResultTypes:
    """Gives the result specs that go with each way of computing a problem."""

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        loose = problem.grid.splitting(
            tuple(a for a in problem.axes if not _is_reduced(problem, a))
        )
        staying = [
            [axis for axis in loose if tensor.layout.size > _largest_shard(problem, axis)]
            for tensor in problem.results
        ]
        forwarded = _forwarded(problem, inherit=any(staying))
        self._settled = [tensor.spec(forwarded) for tensor in problem.results]
        self._waiting = [
            [axis for axis in axes if axis not in sum(spec, ())]
            for axes, spec in zip(staying, self._settled, strict=True)
        ]

    def specs(self, computed: list[Spec]) -> list[Spec]:
        """The results' specs, if the op leaves them sharded as in `computed`."""
        grid, specs = self._problem.grid, []
        for index, tensor in enumerate(self._problem.results):
            shape, spec = tensor.layout.shape, self._settled[index]
            waiting = list(self._waiting[index])
            for axis, dim in placed(computed[index]) if waiting else ():
                if axis in waiting and shape[dim] % grid.count((*spec[dim], axis)) == 0:
                    spec = with_dim(spec, dim, (*spec[dim], axis))
                    waiting.remove(axis)
            for axis in waiting:
                spec = rehomed(grid, shape, spec, axis)
            specs.append(spec)
        return specs


def _forwarded(problem: Problem, inherit: bool) -> Assignment:
    """The axes that keep their factor: the leader's, and those that no operand disputes."""
    constraints = Constraints(problem.grid)
    for tensor in problem.results:
        constraints.add(tensor, empty_fits=True)
    offers = [
        {f: a for f, a in offer.items() if f in constraints.limits} for offer in problem.offers
    ]
    claims = [claim for offer in offers for claim in offer.items()]
    order = [] if problem.rule.leader is None else [offers[problem.rule.leader]]
    order += [dict([claim]) for claim in claims if all(_agree(claim, other) for other in claims)]
    if inherit:
        for factor, heir in problem.rule.heirs.items():
            order += [{heir: offer[factor]} for offer in problem.offers if factor in offer]
    return constraints.merged({}, order)


def _agree(claim: tuple[Factor, Axes], other: tuple[Factor, Axes]) -> bool:
    if claim[0] is other[0]:
        return agree(claim[1], other[1])
    return set(claim[1]).isdisjoint(other[1])


def _is_reduced(problem: Problem, axis: str) -> bool:
    """Whether every operand that carries `axis` has it on a dim that the op sums away."""
    return all(
        any(f.kind is Kind.REDUCTION and not f.kernel for f in tensor.dims[dim])
        for tensor in problem.operands
        for dim, axes in enumerate(tensor.layout.spec)
        if axis in axes
    )


def _largest_shard(problem: Problem, axis: str) -> int:
    """The elements on one device of the largest operand that carries `axis`."""
    layouts = (tensor.layout for tensor in problem.operands)
    return max(x.size // problem.grid.shards(x.spec) for x in layouts if axis in sum(x.spec, ()))
