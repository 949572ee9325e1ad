"""The registry as a list, for the command line and the manual."""

import inspect
import textwrap

from sharding_rules import registry
from sharding_rules.registry import Entry
from sharding_rules.reports.examples import Example, examples

_NO_RULE = "Primitives without a rule"


def text() -> str:
    """Each primitive with what its entry says, and its rule's example beneath."""
    lines = []
    shown = examples()
    for entry in registry.entries():
        origin = "Registered: " if entry.origin == "user" else ""
        lines.append(f"{entry.name:27} {origin}{entry.summary}")
        if entry.rule and (example := shown.get(registry.definition(entry.rule))):
            lines.append(f"{'':29} {example.op}:  {example.rule}")
    return "\n".join(lines)


def markdown() -> str:
    """The manual's page, with the primitives that share a rule together."""
    families: dict[str, dict[str, list[Entry]]] = {}
    for entry in registry.entries():
        if entry.origin == "built-in":
            families.setdefault(_family(entry), {}).setdefault(entry.summary, []).append(entry)
    intro = (
        "`python -m sharding_rules rules --markdown` writes this page from the registry. It covers "
        "every supported version of JAX, so yours may lack some of the primitives. Each example is "
        "an op's types and then its `Rule`, as that prints: one letter for each factor, which is "
        "parallel unless a note follows. [How a sharding is chosen](choosing.md) explains the "
        "terms."
    )
    lines, shown = ["# The rules of each primitive", "", textwrap.fill(intro, 100)], examples()
    for title in sorted(families, key=lambda title: (title == _NO_RULE, title)):
        columns = (
            ["Primitives", "Reason"] if title == _NO_RULE else ["Primitives", "Rule", "Example"]
        )
        lines += ["", f"## {title}", "", _row(columns), "|" + "---|" * len(columns)]
        for members in families[title].values():
            first = members[0]
            names = ", ".join(f"`{entry.name}`" for entry in members)
            if first.rule is None:
                lines.append(_row([names, str(first.reason)]))
            else:
                example = shown.get(registry.definition(first.rule))
                lines.append(_row([names, first.summary, _cell(example)]))
    return "\n".join(lines) + "\n"


def _family(entry: Entry) -> str:
    if entry.rule is None:
        return _NO_RULE
    module = inspect.getmodule(registry.definition(entry.rule))
    return (inspect.getdoc(module) or "").removesuffix(".")


def _cell(example: Example | None) -> str:
    return f"`{example.op}`<br>`{example.rule}`" if example else ""


def _row(cells: list[str]) -> str:
    return f"| {' | '.join(cells)} |"
