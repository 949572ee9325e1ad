"""Which line of a call stack is the user's."""

import linecache
import os
import re
from collections.abc import Sequence
from typing import NamedTuple

_LIBRARY = re.compile(
    r"-packages[/\\](chex|einops|equinox|flax|haiku|jaxtyping|keras|optax)[/\\]"
    r"|[/\\](contextlib|functools)\.py$"
)


class SourceLine(NamedTuple):
    file: str
    line: int

    @property
    def text(self) -> str:
        return linecache.getline(self.file, self.line).strip()

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}"


def blame(stack: Sequence[SourceLine]) -> SourceLine:
    """The innermost line outside the layer libraries: a `Dense` is blamed on its caller."""
    own = (frame for frame in stack if not _LIBRARY.search(frame.file))
    return next(own, stack[0] if stack else SourceLine("<unknown>", 0))
