"""Says in words what a typed strategy does, and why."""

from sharding_rules.ir import resharding
from sharding_rules.ir.mesh import Axes, placed
from sharding_rules.ir.rule import Kind
from sharding_rules.ir.strategy import Strategy


def method(strategy: Strategy) -> str:
    """Returns a strategy's kernels and collectives, as "halo + all-reduce"; "forward" if none."""
    before, after = (
        [step.kind for steps in side for step in steps]
        for side in (strategy.operand_steps, strategy.result_steps)
    )
    kernels = [kernel.name for kernel in strategy.kernels if not kernel.is_idle]
    parts = list(dict.fromkeys([*before, *kernels, *after]))
    moving = " + ".join(part for part in parts if part not in resharding.LOCAL)
    return moving or ("local slice" if resharding.SLICE in parts else "forward")


def reason(strategy: Strategy) -> str:
    """Returns a sentence on why a strategy moves what it moves."""
    clauses = [cause(strategy, index, f"operand {index}") for index in strategy.moved_operands]
    clauses += [
        f"the op reaches across the shards of {_names(kernel.axes)}"
        for kernel in strategy.kernels
        if not kernel.is_idle
    ]
    for index, steps in enumerate(strategy.result_steps):
        clauses += [_result_clause(strategy, index, step) for step in steps if step.share]
    if not clauses:
        return "Each device already holds what it needs."
    text = "; ".join(dict.fromkeys(clauses))
    return f"{text[0].upper()}{text[1:]}."


def need(strategy: Strategy, index: int, name: str) -> str | None:
    """Returns what the op itself requires of a resharded operand, as in "dim 1 of x whole".

    Returns None if the operand is resharded only because that costs less.
    """
    if (lost := _lost_axes(strategy, index)) is None:
        return f"{name} summed"
    is_whole = all(f.kind is Kind.WHOLE for f in strategy.op.operands[index].dims[lost[0]])
    is_own = set(lost[1]) <= set(strategy.op.axes)
    return f"dim {lost[0]} of {name} whole" if is_whole and is_own else None


def cause(strategy: Strategy, index: int, name: str) -> str:
    """Returns why operand `index`, which is called `name`, cannot keep its sharding."""
    if (needed := need(strategy, index, name)) or (lost := _lost_axes(strategy, index)) is None:
        return f"the op needs {needed}"
    variant = strategy.op
    grid = strategy.op.grid
    dim, axes = lost
    factors = variant.operands[index].dims[dim]
    where = f"dim {dim} of {name}"
    if hidden := tuple(axis for axis in axes if axis not in variant.axes):
        return f"an enclosing vmap uses {_names(hidden)}, which {where} also carries"
    own = {f: held for f, held in variant.preferences[index].items() if f in factors}
    sizes = (
        size
        for result in variant.results
        for size, held in zip(result.shape, result.dims, strict=True)
        if held == factors
    )
    fits = grid.splitting(sum(own.values(), ())) == axes and variant.constraints.allows(own)
    if not fits or any(size % grid.count(axes) for size in sizes):
        return f"the shards of {_names(axes)} on {where} do not fit the result"
    if sum(map(bool, variant.preferences)) > 1:
        return f"the operands disagree, and {_names(axes)} leaves {where}"
    return f"it costs least to take {_names(axes)} off {where}"


def _lost_axes(strategy: Strategy, index: int) -> tuple[int, Axes] | None:
    """The first dim of operand `index` that cannot keep its axes, with those axes."""
    splitting = strategy.op.grid.splitting
    inner = strategy.inner_operands[index].spec
    for dim, axes in enumerate(map(splitting, strategy.op.operands[index].sharding.spec)):
        if splitting(inner[dim])[: len(axes)] != axes:
            return dim, axes
    return None


def _result_clause(strategy: Strategy, index: int, step: resharding.Step) -> str:
    if step.kind in resharding.REDUCTIONS:
        return f"partial results are combined over {_names(step.axes)}"
    if (dim := dict(placed(strategy.results[index].spec)).get(step.axes[-1])) is None:
        return f"the result's type lacks {_names(step.axes)}"
    return f"the result's type has {step.axes[-1]} on dim {dim}"


def _names(axes: Axes) -> str:
    return axes[0] if len(axes) == 1 else f"({', '.join(axes)})"
