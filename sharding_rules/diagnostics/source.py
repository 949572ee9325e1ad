"""Which line of a call stack is the user's."""

import linecache
import os
import re
from collections.abc import Sequence
from traceback import walk_stack
from typing import Any, NamedTuple

from sharding_rules.private import source_info_util, traceback_util

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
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


def hide_frames() -> None:
    """Keeps this package's frames out of JAX's tracebacks and source lines."""
    if _PACKAGE not in traceback_util._exclude_paths:
        traceback_util.register_exclusion(_PACKAGE)
        source_info_util.register_exclusion(_PACKAGE + os.sep)


def frames(traceback: Any) -> list[SourceLine]:
    """The frames of a JAX traceback that are outside JAX and this package. It ends at a jit."""
    return [SourceLine(f.file_name, f.start_line) for f in source_info_util.user_frames(traceback)]


def call_stack() -> list[SourceLine]:
    """The same for the op being bound: where it was first traced, then the whole present stack."""
    present = (SourceLine(frame.f_code.co_filename, line) for frame, line in walk_stack(None))
    own = [line for line in present if source_info_util.is_user_filename(line.file)]
    return frames(source_info_util.current().traceback) + own
