"""The list of primitives with their rules, for the command line and the manual."""

import inspect
import textwrap

from sharding_rules import registry, rules
from sharding_rules.rules.table import RuleFn


def _summary(rule: RuleFn) -> str:
    return (inspect.getdoc(rule) or "A rule without a docstring.").splitlines()[0]


def entries() -> dict[str, str]:
    """What each primitive's rule says, by name. A user's rule replaces the built-in one."""
    found = {name: f"No rule. {reason}" for name, reason in rules.EXEMPT.items()}
    found |= {name: _summary(rule) for name, rule in rules.RULES.items()}
    found |= {p.name: f"Registered: {_summary(rule)}" for p, rule in registry.user_rules().items()}
    return dict(sorted(found.items()))


def markdown() -> str:
    """The manual's page, with the primitives that share a rule together."""
    families: dict[str, dict[str, list[str]]] = {}
    for name, rule in sorted(rules.RULES.items()):
        about = (inspect.getdoc(inspect.getmodule(rule)) or "").removesuffix(".")
        families.setdefault(about, {}).setdefault(_summary(rule), []).append(name)
    families = dict(sorted(families.items()))
    for name, reason in sorted(rules.EXEMPT.items()):
        families.setdefault("Primitives without a rule", {}).setdefault(reason, []).append(name)
    intro = (
        "`python -m sharding_rules rules --markdown` writes this page from the registry. It covers "
        "every supported version of JAX, so yours may lack some of the primitives. "
        "[How a sharding is chosen](choosing.md) explains the terms."
    )
    lines = ["# The rules of each primitive", "", textwrap.fill(intro, 100)]
    for title, members in families.items():
        lines += ["", f"## {title}", "", "| Primitives | Rule |", "|---|---|"]
        lines += [
            f"| {', '.join(f'`{n}`' for n in names)} | {text} |" for text, names in members.items()
        ]
    return "\n".join(lines) + "\n"
