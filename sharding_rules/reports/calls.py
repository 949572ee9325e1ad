"""A call of the user's function, as one on its arrays alone."""

import contextlib
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.sharding import AbstractMesh, Mesh

from sharding_rules import private, staging
from sharding_rules.avals import ARRAYS
from sharding_rules.hosts.sharding_plan import dotted
from sharding_rules.private import Fn, Params, Tree, Value


class Call:
    """Leaves that are not arrays, such as an Equinox module's functions, stay as they are.

    Attributes:
        arrays: The arrays among the arguments' leaves. A ref stands there as the type of its array.
        refs: The indices of those.
        names: The name of each, such as `params['embed']`.
        dotted_names: The same as a plan has them, such as "params.embed".
        titles: The name of each positional argument.
        owners: For each array, the position or the keyword of its argument.
    """

    def __init__(self, fn: Fn, args: Sequence[Tree], kwargs: Params) -> None:
        self._fn = fn
        found, self._structure = jax.tree.flatten_with_path((args, kwargs))
        self._leaves = [leaf for _, leaf in found]
        paths = [path for path, leaf in found if isinstance(leaf, ARRAYS)]
        self.arrays: list[Any] = [leaf for leaf in self._leaves if isinstance(leaf, ARRAYS)]
        self.refs = [
            i
            for i, x in enumerate(self.arrays)
            if isinstance(x, jax.Ref) or getattr(x, "is_ref", False)
        ]
        for index in self.refs:
            ref = self.arrays[index]
            self.arrays[index] = jax.ShapeDtypeStruct(
                ref.shape, ref.dtype, sharding=ref.sharding if mesh_of(ref) else None
            )
        self.owners = [path[1].key if path[0].idx else path[1].idx for path in paths]
        self.titles = list(itertools.islice(_parameters(fn), len(args)))
        titles = dict[Any, str](enumerate(self.titles))
        self.dotted_names = [
            dotted(titles.get(owner, owner), path[2:])
            for owner, path in zip(self.owners, paths, strict=True)
        ]
        self.names = [
            f"{titles.get(owner, owner)}{jax.tree_util.keystr(path[2:])}"
            for owner, path in zip(self.owners, paths, strict=True)
        ]

    def on_arrays(self) -> Callable[..., list[jax.Array]]:
        """A function from values for `arrays` to the arrays among the results.

        Those start with the new values of what the call updates in place: refs, and the leaves of
        mutable trees such as Flax NNX's modules.
        """

        @functools.wraps(self._fn, ["__name__"], [])
        def fn(*arrays: Any) -> list[jax.Array]:
            given = [jax.new_ref(x) if i in self.refs else x for i, x in enumerate(arrays)]
            args, kwargs = self._rebuilt(given, lambda leaf: leaf)
            results = jax.tree.leaves(self._fn(*args, **kwargs))
            old = set(map(id, (*self._leaves, *arrays, *results)))
            updated = [x for x in jax.tree.leaves((args, kwargs)) if id(x) not in old]
            updated = [x[...] if isinstance(x, jax.Ref) else x for x in updated]
            return [leaf for leaf in updated + results if isinstance(leaf, jax.Array)]

        del fn.__wrapped__  # JAX would take the signature from it
        return fn

    def donated(self, types: Sequence[Value]) -> list[int]:
        """Returns the indices of the refs, and of the arrays that a jitted function donates.

        `types` stands for `arrays`.
        """
        if not isinstance(self._fn, jax.stages.Wrapped):
            return self.refs
        body = private.opened(staging.jaxpr_of(self.on_arrays(), *types))
        flags = (zip(e.invars, e.params.get("donated_invars", ()), strict=False) for e in body.eqns)
        donated = {id(var) for pairs in flags for var, is_donated in pairs if is_donated}
        return [i for i, var in enumerate(body.invars) if id(var) in donated or i in self.refs]

    def like_args(self, values: Sequence[Value]) -> tuple[Tree, ...]:
        """Trees like the positional arguments, with `values` for the arrays and None elsewhere."""
        return tuple(self._rebuilt(values, lambda leaf: None)[0])

    def _rebuilt(self, values: Sequence[Value], other: Callable[[Any], Any]) -> Tree:
        rest = iter(values)
        leaves = [next(rest) if isinstance(x, ARRAYS) else other(x) for x in self._leaves]
        return jax.tree.unflatten(self._structure, leaves)


def _parameters(fn: Fn) -> Iterator[str]:
    """The names of a function's positional arguments, without end."""
    names = []
    with contextlib.suppress(ValueError):  # some built-in functions have no signature
        found = inspect.signature(fn).parameters.values()
        names = [p.name for p in found if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    yield from names
    yield from (f"args[{index}]" for index in itertools.count(len(names)))


def mesh_of(x: Value) -> Mesh | AbstractMesh | None:
    """The mesh that a leaf is sharded on, if any."""
    mesh = getattr(getattr(x, "sharding", None), "mesh", None)
    return None if mesh is None or mesh.empty else mesh


def entering(mesh: Mesh | AbstractMesh) -> contextlib.AbstractContextManager[Any]:
    return jax.set_mesh(mesh) if isinstance(mesh, Mesh) else jax.sharding.use_abstract_mesh(mesh)
