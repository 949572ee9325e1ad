"""What a report does not know of a program, and what else in it may mislead."""

import os
from collections.abc import Iterator, Sequence

from sharding_rules import registry
from sharding_rules.diagnostics import source
from sharding_rules.pipeline import Program
from sharding_rules.reports.costed_ops import CostedOp
from sharding_rules.rules import arithmetic


def of(program: Program, ops: Sequence[CostedOp], names: Sequence[str]) -> list[str]:
    """Returns a sentence for each. `names` has the name of each argument."""
    machine = program.schedule.model.machine
    callers = source.call_stack()
    found = [_sentence(name, costed.line(callers)) for costed in ops for name in _unknowns(costed)]
    if machine.stands_in_for:
        stand_in = f"The device {machine.stands_in_for!r} is unknown, and {machine.name} stands in"
        found.insert(0, f"{stand_in} for it. Machine.measure times the real one.")
    given = os.environ.get("XLA_FLAGS", "").split()
    lacking = [flag for flag in machine.overlap_flags.split() if flag not in given]
    if lacking and any(costed.hidden for costed in ops):
        found.append(
            f"On {machine.name}, arithmetic hides communication only with these in XLA_FLAGS: "
            f"{' '.join(lacking)}"
        )
    if sentence := unpaired([names[index] for index in program.reading.unpaired]):
        found.append(sentence)
    return list(dict.fromkeys(found))


def unpaired(names: Sequence[str]) -> str | None:
    """Returns the sentence on the donated arguments of these names, if there are any."""
    if not names:
        return None
    more = f", nor with {len(names) - 1} more" * (len(names) > 1)
    lost = "An update that is not returned does not count."
    return f"No result pairs with the donated {names[0]}{more}. {lost}"


def _sentence(name: str, line: source.SourceLine) -> str:
    if name == "while":
        return f"The number of trips of the while loop at {line} is unknown. It counts once."
    return f"What {name} at {line} computes, holds and sends is unknown."


def _unknowns(costed: CostedOp) -> Iterator[str]:
    if (eqn := costed.origin.eqn) is None:
        return
    if costed.origin.is_boundary or costed.number in costed.program.inner:  # its ops are listed too
        yield from ["while"] * (registry.facts_of(eqn.primitive).control == "while")
    else:
        yield from arithmetic.unknowns(eqn)
        if eqn.params.get("sharding_rule", True) is None:
            yield eqn.primitive.name
