"""`ShapeDtypeStruct`, which libraries compare with `==` as a check of shapes."""

import dis
import inspect
import traceback

import jax
from jax.sharding import AbstractMesh, NamedSharding

from sharding_rules.private import Fn


def equal(stock: Fn, struct: jax.ShapeDtypeStruct, other: object) -> bool:
    """Hooks `ShapeDtypeStruct.__eq__`, in which stock counts the sharding that `eval_shape` adds.

    A written `==` or `!=` ignores a sharding that is only a type, and so does the check that two
    trees have one structure. A lookup in a cache, a dict or a list does not, and the hash stays
    stock's, so nothing that is keyed on a struct is reused for another sharding.
    """
    if stock(struct, other):
        return True
    if not isinstance(other, jax.ShapeDtypeStruct):
        return False
    return stock(_without_type(struct), _without_type(other)) and _is_a_check()


def _without_type(struct: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
    """`struct` without its sharding, if that names Explicit axes and no devices."""
    mesh = struct.sharding.mesh if isinstance(struct.sharding, NamedSharding) else None
    is_type = isinstance(mesh, AbstractMesh) and mesh.explicit_axes and struct.format.layout is None
    return struct.update(sharding=None) if is_type else struct


def _is_a_check() -> bool:
    """Whether every `__eq__` under way comes from an operator or a tree match, not from a lookup.

    Hashes alone would not keep caches apart: jit's compares a tree's static fields without them.
    """
    for frame, _ in traceback.walk_stack(inspect.currentframe()):
        if frame.f_code.co_name == "__eq__" and (caller := frame.f_back):
            is_operator = dis.opname[caller.f_code.co_code[caller.f_lasti]] == "COMPARE_OP"
            if not is_operator and "flatten_up_to" not in caller.f_code.co_names:
                return False
    return True
