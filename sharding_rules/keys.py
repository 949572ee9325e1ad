"""Keys that tell apart values which are equal, or print alike, but compute other results.

`0.0 == -0.0` and `1 == 1.0 == True`, a NaN equals nothing, and an array prints only some digits.
"""

from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import numpy as np

_PLAIN = (int, str, type(None))


def exact(value: Any) -> Hashable:
    """Returns a key that two values share only if they have the same type and the same bits."""
    kind: Any = type(value)
    if kind in _PLAIN:
        return value
    if isinstance(value, tuple | list):
        return kind, *map(exact, value)
    if isinstance(value, float | complex | np.generic | np.ndarray):
        array = np.asarray(value)
        return kind, array.dtype, array.shape, array.tobytes()
    if kind is frozenset:
        return kind, frozenset(map(exact, value))
    if kind is dict:
        return kind, *map(exact, value.items())
    return kind, value


class Params(Mapping[str, Any]):
    """An op's parameters, as a mapping that compares and hashes by `exact`."""

    __slots__ = ("_key", "_params")

    def __init__(self, params: Mapping[str, Any]) -> None:
        self._params = dict(params)
        self._key = (*params, *map(exact, params.values()))

    def __getitem__(self, name: str) -> Any:
        return self._params[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._params)

    def __len__(self) -> int:
        return len(self._params)

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Params) and self._key == other._key
