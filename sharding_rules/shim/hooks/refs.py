"""Reads and writes of a sharded ref work as those of an array do.

JAX lowers them as ops on the ref's array, which are planned like any others. Only their types,
which it works out apart from those ops, need hooks.
"""

from typing import Any

import jax

from sharding_rules import avals, private, staging
from sharding_rules.private import Aval, Fn, Tree, Value, core
from sharding_rules.tracing import reshards
from sharding_rules.tracing.reshards import Why


def view_type(stock: Fn, transform: Any, aval: Aval) -> Aval:
    """Hooks `transform_type`, where stock refuses to index or reshape most sharded refs.

    The view gets the sharding that the same expression has on an array.
    """
    indices, structure = jax.tree.flatten(transform)
    # Pallas also calls this while it lowers a kernel, when the indices are MLIR's values.
    known = [x if type(x) is core.ShapedArray else avals.type_of(x) for x in (aval, *indices)]
    if not any(x and avals.explicit_mesh([x]) and any(avals.spec_of(x)) for x in known):
        return stock(transform, aval)
    types: list[Aval] = [
        x if isinstance(x, core.AbstractValue) else core.typeof(x) for x in indices
    ]
    if not (mesh := avals.explicit_mesh([aval, *types])):
        return stock(transform, aval)
    view = stock(transform, avals.with_spec(aval, mesh, ()))
    if type(view) is not core.ShapedArray:
        return view

    def read(array: jax.Array, *leaves: jax.Array) -> jax.Array:
        return private.transform_array(array, [jax.tree.unflatten(structure, leaves)])

    with jax.sharding.use_abstract_mesh(mesh):
        (found,) = staging.jaxpr_of(read, private.plain_storage(aval), *types).out_avals
    return view.update(sharding=found.sharding)


def add_any_sharding(stock: Fn, ref: Value, value: Any, *indices: Value, tree: Tree) -> Any:
    """Hooks `_addupdate_abstract_eval`, where stock wants the value sharded as the view is."""
    if type(value) is core.ShapedArray and avals.explicit_mesh(
        [getattr(ref, "inner_aval", None), value]
    ):
        view = ref.inner_aval
        for transform in jax.tree.unflatten(tree, indices):
            view = transform.transform_type(view)
        if view.shape == value.shape:
            value = value.update(sharding=view.sharding)
    return stock(ref, value, *indices, tree=tree)


def write(stock: Fn, array: Value, value: Any, indices: Value, tree: Tree) -> Value:
    """Hooks `_swap_discharge` and `_addupdate_discharge`, whose ops may change the array's type.

    The new contents are the last result, or the only one. They take the ref's sharding.
    """
    results = stock(array, value, indices, tree)
    if (aval := avals.type_of(array)) is None:
        return results
    if isinstance(results, tuple):
        return results[0], reshards.match(results[1], aval, Why.REF)
    return reshards.match(results, aval, Why.REF)
