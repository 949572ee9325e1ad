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

    @property
    def is_own(self) -> bool:
        """Whether it is known, and outside the layer libraries."""
        return self.line > 0 and not _LIBRARY.search(self.file)

    def __str__(self) -> str:
        return f"{os.path.basename(self.file)}:{self.line}"


def blame(stack: Sequence[SourceLine]) -> SourceLine:
    """The innermost line outside the layer libraries: a `Dense` is blamed on its caller."""
    own = (frame for frame in stack if frame.is_own)
    return next(own, stack[0] if stack else SourceLine("<unknown>", 0))
