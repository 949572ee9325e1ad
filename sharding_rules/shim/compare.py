"""Prints how the source of the hooks' targets differs between two installs of JAX.

    python -m sharding_rules.shim.compare OLD NEW

Each is a virtual environment, or any other folder with a `jax` package under it. Comments and
docstrings are left out. Neither install is imported.
"""

import argparse
import ast
import difflib
import pathlib
from collections.abc import Sequence

from sharding_rules.shim.table import HOOKS


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m sharding_rules.shim.compare", description=__doc__)
    parser.add_argument("old", type=_private_folder)
    parser.add_argument("new", type=_private_folder)
    options = parser.parse_args(argv)
    targets = dict.fromkeys(hook.target for hook in HOOKS)
    changed = 0
    for target in targets:
        old = _source(options.old, target)
        new = _source(options.new, target)
        if old != new:
            changed += 1
            names = f"old {target}", f"new {target}"
            print(*difflib.unified_diff(old, new, *names, lineterm=""), "", sep="\n")
    print(f"{changed} of {len(targets)} targets changed.")


def _private_folder(path: str) -> pathlib.Path:
    root = pathlib.Path(path).resolve()
    for found in (root / "_src", *sorted(root.glob("**/jax/_src"))):
        if (found / "core.py").is_file():
            return found
    raise argparse.ArgumentTypeError(f"there is no jax package under {path}")


def _source(folder: pathlib.Path, target: str) -> list[str]:
    """The lines of a target's last definition; none if that install lacks it."""
    module, _, path = target.partition(":")
    file = folder.joinpath(*module.split(".")).with_suffix(".py")
    node: ast.AST | None = ast.parse(file.read_bytes()) if file.is_file() else None
    for name in path.split("."):
        named = [n for n in getattr(node, "body", ()) if getattr(n, "name", None) == name]
        node = named[-1] if named else None
    if not isinstance(node, ast.FunctionDef):
        return []
    node.body = node.body[1:] if ast.get_docstring(node) else node.body
    return ast.unparse(node).splitlines()


if __name__ == "__main__":
    main()
