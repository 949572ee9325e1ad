"""Folds what repeated layers have in common, for display."""

import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TypeVar

T = TypeVar("T")

_NUMBER = re.compile(r"(\d+)")


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    """The items that share a key, in the order of the first of each."""
    groups: dict[Hashable, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def stem(name: str) -> tuple[str, ...]:
    """A name without its numbers, which is the same in every layer."""
    return tuple(_NUMBER.split(name)[::2])


def common_name(names: Sequence[str]) -> str:
    """One name for some that share a `stem`, with `*` for each number that varies."""
    columns = zip(*map(_NUMBER.split, names), strict=True)
    return "".join(column[0] if len(set(column)) == 1 else "*" for column in columns)
