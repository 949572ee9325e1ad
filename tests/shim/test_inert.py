"""With no Explicit axis in play, the plugin changes no program, no result and no error."""

import contextlib
import importlib
import pathlib
import re
import types
from functools import partial
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from absl.testing import absltest, parameterized
from jax import P, lax, random
from jax.experimental import pallas as pl
from jax.experimental.pallas import ops
from jax.extend import backend
from jax.extend.core import Primitive
from jax.sharding import AbstractDevice, AbstractMesh, AxisType, NamedSharding

import sharding_rules
from tests.helpers import XY, floats, ints, make_mesh


def off_and_on(fn):
    """What `fn` gives without the plugin and with it. No trace of the first serves the second."""
    found = []
    for switch in (contextlib.nullcontext, sharding_rules.enable):
        assert not sharding_rules.is_enabled()
        jax.clear_caches()
        with switch():
            found.append(fn())
    return found


# JAX's own kernels. Each function takes the module, and gives a function and its arguments.

TPU = AbstractDevice("TPU v5 lite", 1, "tpu")
HOPPER = AbstractDevice("NVIDIA H100 80GB HBM3", 1, "cuda")
BLACKWELL = AbstractDevice("NVIDIA B200", 1, "cuda")
TILES = dict(tile_m=128, tile_n=128, tile_k=64, max_concurrent_steps=2)
BLOCKS = dict(block_m=64, block_n=64, block_k=64, max_concurrent_steps=2, grid_block_n=1)


def struct(dtype, *shape):
    return jax.ShapeDtypeStruct(shape, dtype)


f32 = partial(struct, np.float32)
f16 = partial(struct, np.float16)
i32 = partial(struct, np.int32)


def with_gradient(fn, count=1):
    return jax.value_and_grad(lambda *args: fn(*args).sum(), range(count))


def ring():
    device = jax.sharding.get_abstract_mesh().abstract_device
    return AbstractMesh((jax.device_count(),), ("x",), (AxisType.Auto,), abstract_device=device)


def on_ring(fn):
    mesh = ring()

    def mapped(*args):
        with jax.sharding.use_abstract_mesh(mesh):
            return jax.shard_map(fn, in_specs=P("x"), out_specs=P("x"), check_vma=False)(*args)

    return mapped


def tpu_all_gather(module):
    mesh = ring()

    def gathered(x):
        with jax.sharding.use_abstract_mesh(mesh):
            return module.all_gather(x, mesh=mesh, axis_name="x")

    return gathered, f32(64, 128)


def flash_attention(module):
    fn = partial(module.flash_attention, causal=True)
    return with_gradient(fn, 3), *[f32(1, 1, 256, 128)] * 3


def splash_attention(module):
    masks = kernel_module("tpu.splash_attention.splash_attention_mask")
    mask = masks.MultiHeadMask([masks.CausalMask((256, 256))])
    fn = module.make_splash_mha_single_device(mask)
    return with_gradient(fn, 3), *[f32(1, 256, 128)] * 3


def tpu_paged_attention(module):
    fn = partial(module.paged_attention, pages_per_compute_block=2)
    pages = f32(1, 8, 16, 128)
    return fn, f32(2, 8, 128), pages, pages, i32(2), i32(2, 4)


def ragged_paged_attention(module):
    fn = partial(module.ragged_paged_attention, num_kv_pages_per_block=2, num_queries_per_block=8)
    return fn, f32(16, 2, 128), f32(8, 16, 2, 128), i32(2), i32(2, 4), i32(3), i32(1)


def megablox(module):
    """The gradient calls `tgmm`."""
    fn = kernel_module("tpu.megablox.ops").gmm
    return with_gradient(fn, 2), f32(256, 128), f32(2, 128, 128), i32(2)


def random_bits(name):
    return lambda module: (
        partial(getattr(module, name), bit_width=32, shape=(256, 256)),
        struct(np.uint32, 2),
    )


def triton_attention(module):
    fn = partial(module.mha, segment_ids=None, causal=True)
    return with_gradient(fn, 3), *[f16(1, 128, 1, 64)] * 3


def decode_attention(module):
    keys = f16(1, 256, 1, 64)
    return partial(module.gqa, k_splits=2), f16(1, 16, 64), keys, keys


def triton_paged_attention(module):
    fn = partial(module.paged_attention, pages_per_compute_block=2, k_splits=2)
    pages = f16(1, 8, 16, 64)
    return fn, f16(2, 16, 64), pages, pages, i32(2, 4), i32(2)


def norm(name):
    return lambda module: (
        with_gradient(getattr(module, name), 3),
        *(f32(1, 8, 128), f32(128), f32(128)),
    )


def mgpu_attention(module):
    backward = dict(block_q_dkv=64, block_kv_dkv=64, block_q_dq=64, block_kv_dq=64)
    config = module.TuningConfig(64, 64, 2, **backward)
    cuda = types.SimpleNamespace(cuda_runtime_get_version=lambda: 13000)

    def attention(q, k, v):
        return module.attention(q, k, v, config)

    @mock.patch.object(module, "cuda_versions", cuda)
    def with_cuda(q, k, v):
        return with_gradient(attention, 3)(q, k, v)

    return with_cuda, *[f16(1, 128, 1, 64)] * 3


def mgpu_pipelined_attention(module):
    fn = partial(module.attention_with_pipeline_emitter, config=module.TuningConfig(64, 64, 2))
    return fn, *[f16(1, 128, 1, 64)] * 3


def hopper_matmul(module):
    fn = partial(module.matmul, c=None, config=module.TuningConfig(**TILES))
    return fn, f16(256, 128), f16(128, 256)


def mixed_matmul(module):
    config = module.TuningConfig(**TILES)
    fn = partial(module.mixed_matmul_kernel, out_dtype=np.float16, config=config)
    return fn, struct(np.int8, 256, 128), f16(128, 256)


def collective_matmul(module):
    config = kernel_module("gpu.hopper_matmul_mgpu").TuningConfig(**TILES)
    fn = partial(module.all_gather_lhs_matmul, axis_name="x", config=config)
    return on_ring(fn), f16(8 * 128, 128), f16(8 * 128, 256)


def blackwell_matmul(module):
    config = module.TuningConfig(**TILES, collective=False)
    return partial(module.matmul_kernel, config=config), f16(256, 128), f16(128, 256)


def blackwell_ragged_dot(module):
    minor = module.blackwell_matmul_mgpu.MatmulDimension.N
    config = module.TuningConfig(**TILES, collective=True, grid_tile_width=1, grid_minor_dim=minor)
    return partial(module.ragged_dot_kernel, config=config), f16(256, 128), f16(2, 128, 256), i32(2)


def ragged_dot(name, rhs):
    def make(module):
        fn = partial(getattr(module, name), **BLOCKS)
        return lambda x, y, sizes: fn(x, y, group_sizes=sizes), f16(128, 128), rhs, i32(2)

    return make


def collective(name):
    return lambda module: (on_ring(partial(getattr(module, name), axis_name="x")), f32(512, 128))


KERNELS = [
    ("tpu.all_gather", TPU, tpu_all_gather),
    ("tpu.example_kernel", TPU, lambda m: (m.double, f32(8, 128))),
    ("tpu.flash_attention", TPU, flash_attention),
    (
        "tpu.matmul",
        TPU,
        lambda m: (partial(m.matmul, block_shape=(128, 128)), *[f32(256, 256)] * 2),
    ),
    ("tpu.megablox.gmm", TPU, megablox),
    ("tpu.paged_attention.paged_attention_kernel", TPU, tpu_paged_attention),
    ("tpu.ragged_paged_attention.kernel", TPU, ragged_paged_attention),
    ("tpu.random.philox", TPU, random_bits("philox_random_bits")),
    ("tpu.random.threefry", TPU, random_bits("plthreefry_random_bits")),
    ("tpu.splash_attention.splash_attention_kernel", TPU, splash_attention),
    ("gpu.all_gather_mgpu", HOPPER, collective("all_gather")),
    ("gpu.attention_mgpu", HOPPER, mgpu_attention),
    ("gpu.attention_mgpu", HOPPER, mgpu_pipelined_attention),
    ("gpu.blackwell_matmul_mgpu", BLACKWELL, blackwell_matmul),
    ("gpu.blackwell_ragged_dot_mgpu", BLACKWELL, blackwell_ragged_dot),
    ("gpu.collective_matmul_mgpu", HOPPER, collective_matmul),
    ("gpu.hopper_matmul_mgpu", HOPPER, hopper_matmul),
    ("gpu.hopper_mixed_type_matmul_mgpu", HOPPER, mixed_matmul),
    ("gpu.ragged_dot_mgpu", HOPPER, ragged_dot("ragged_dot", f16(2, 128, 128))),
    ("gpu.reduce_scatter_mgpu", HOPPER, collective("reduce_scatter")),
    ("gpu.transposed_ragged_dot_mgpu", HOPPER, ragged_dot("transposed_ragged_dot", f16(128, 128))),
    # Triton's, which later versions of JAX lack.
    ("gpu.attention", HOPPER, triton_attention),
    ("gpu.decode_attention", HOPPER, decode_attention),
    ("gpu.layer_norm", HOPPER, norm("layer_norm")),
    ("gpu.paged_attention", HOPPER, triton_paged_attention),
    ("gpu.rms_norm", HOPPER, norm("rms_norm")),
    ("gpu.softmax", HOPPER, lambda m: (m.softmax, f32(8, 128))),
]


def kernel_module(name):
    return importlib.import_module(f"{ops.__name__}.{name}")


def installed_kernels():
    """The names of the modules under `pallas.ops` that launch a kernel."""
    root = pathlib.Path(ops.__file__).parent
    launch = re.compile(r"\b(pallas_call|core_map|pl\w*\.kernel)\b")
    files = [file for file in root.rglob("*.py") if launch.search(file.read_text())]
    return {".".join(file.relative_to(root).with_suffix("").parts) for file in files}


INSTALLED = installed_kernels()


@contextlib.contextmanager
def configured(name, value):
    before = getattr(jax.config, name)
    jax.config.update(name, value)
    try:
        yield
    finally:
        jax.config.update(name, before)


@contextlib.contextmanager
def lowering_for(device):
    """No mesh and no source locations. A kernel that asks for the device is told of this one."""
    capability = "10.0" if device is BLACKWELL else "9.0"
    chip = types.SimpleNamespace(
        device_kind=device.device_kind, core_count=4, compute_capability=capability
    )
    with (
        configured("jax_traceback_in_locations_limit", 0),
        jax.sharding.use_abstract_mesh(AbstractMesh((), (), abstract_device=device)),
        mock.patch.object(jax, "devices", return_value=[chip]),
        mock.patch.object(jax, "local_devices", return_value=[chip]),
        mock.patch.object(backend, "get_default_device", return_value=chip),
    ):
        yield


def lowered(device, make):
    with lowering_for(device):
        fn, *args = make()
        traced = jax.jit(fn).trace(*args)
        return traced.lower(lowering_platforms=(device.platform,)).as_text()


class KernelTest(parameterized.TestCase):
    @parameterized.named_parameters(
        (f"{index}_{row[0]}", *row) for index, row in enumerate(KERNELS) if row[0] in INSTALLED
    )
    def test_same_module(self, name, device, make):
        off, on = off_and_on(lambda: lowered(device, lambda: make(kernel_module(name))))
        self.assertRegex(off, r"custom_call @\S*(tpu_custom_call|mosaic_gpu|triton)")
        self.assertTrue(on == off, "The modules differ.")

    def test_every_kernel_is_listed(self):
        self.assertIn("tpu.flash_attention", INSTALLED)
        self.assertEmpty(INSTALLED - {name for name, _, _ in KERNELS})

    def test_a_change_inside_a_kernel_is_seen(self):
        def make():
            factor = 3 if sharding_rules.is_enabled() else 2
            fn = pl.pallas_call(lambda x, out: out.set(x[...] * factor), f32(8, 128))
            return fn, f32(8, 128)

        off, on = off_and_on(lambda: lowered(TPU, make))
        self.assertNotEqual(on, off)


# The hooked functions. Each program takes one array, of shape (4, 4).


@jax.tree_util.register_pytree_node_class
class Box:
    """A pytree that binds an op whenever it is rebuilt, and so holds only arrays."""

    def __init__(self, value):
        self.value = jnp.positive(value) * 2

    def tree_flatten(self):
        return (self.value,), None

    @classmethod
    def tree_unflatten(cls, _, leaves):
        return cls(*leaves)


def grad_of(fn):
    return jax.grad(lambda x: fn(x).sum())


def custom_jvp(rule, fn=jnp.sin):
    wrapped = jax.custom_jvp(fn)
    wrapped.defjvp(rule)
    return lambda x: jax.jvp(wrapped, (x,), (x,))


def custom_vjp(forward=lambda x: (x, None), backward=lambda _, g: (g,)):
    wrapped = jax.custom_vjp(lambda x: x)
    wrapped.defvjp(forward, backward)
    return grad_of(wrapped)


def conv(x):
    return lax.conv(x[None, None], x[None, None, :2, :2], (1, 1), "SAME")


def written(x, index=1):
    ref = jax.new_ref(x)
    ref[index] = x[0]
    jax.ref.addupdate(ref, index, x[1])
    return ref[...]


def viewed(x):
    def kernel(ref, out):
        out[...] = ref.at[pl.ds(pl.program_id(0), 2)][...]

    return pl.pallas_call(kernel, f32(2, 4), grid=(2,), interpret=True)(x)


def foreign(x, name="foreign", **params):
    primitive = Primitive(name)
    primitive.def_abstract_eval(lambda x, **_: x)
    return str(jax.make_jaxpr(partial(primitive.bind, **params))(x)).count("\n")


def attend(x, **options):
    return jax.nn.dot_product_attention(*[x[None, :, None]] * 3, **options)


def symbolic(fn):
    shape = jax.export.symbolic_shape("n, 4")
    return lambda x: jax.eval_shape(fn, f32(*shape)).ndim


def whole():
    return NamedSharding(jax.sharding.get_abstract_mesh(), P())


def mapped(x, *axes):
    spec = P(*axes)
    mesh = jax.sharding.get_abstract_mesh()
    mesh = make_mesh(auto=XY) if mesh.empty else mesh
    return jax.shard_map(lambda x: x, mesh=mesh, in_specs=spec, out_specs=spec)(x)


def constraint():
    mesh = jax.sharding.get_abstract_mesh()
    return NamedSharding(make_mesh(auto=XY), P("x")) if mesh.empty else P()


def key():
    return random.key(0)


def step(carry, x):
    return carry, x


INDICES = ints(4, 4)

PROGRAMS = dict(
    foreign_primitive=lambda x: foreign(x, sharding="rows", dst_sharding="columns"),
    foreign_primitive_named_scan=lambda x: foreign(x, "scan"),
    token=lambda x: (lax.after_all(lax.create_token()), x)[1],
    stated_sharding=lambda x: jnp.dot(x, x, out_sharding=whole()),
    gradient=grad_of(lambda x: jnp.broadcast_to(x * x, (2, 4, 4))),
    gradient_of_ref=grad_of(written),
    float0=lambda x: jax.vjp(lambda i: x[i], INDICES)[1](x)[0].shape,
    jvp=lambda x: jax.jvp(jnp.sin, [x], [x]),
    linearize=lambda x: jax.linearize(jnp.sin, x)[1](x),
    linearize_of_box=lambda x: jax.linearize(lambda box: box.value, Box(x))[1](Box(x)),
    linear_transpose=lambda x: jax.linear_transpose(jnp.transpose, x)(x),
    custom_jvp=custom_jvp(lambda xs, ts: [xs[0], ts[0]]),
    custom_jvp_of_box=custom_jvp(lambda xs, ts: (Box(xs[0]), Box(ts[0])), Box),
    custom_vjp=custom_vjp(),
    conv_gradient=grad_of(conv),
    window_gradient=grad_of(lambda x: lax.reduce_window(x, 0.0, lax.add, (2, 2), (1, 1), "SAME")),
    vmap=lambda x: jax.vmap(lambda x, _: (x, 1.0), (1, None))(x, "text"),
    vmap_of_conv=lambda x: jax.vmap(conv)(x[None]),
    vmap_of_psum=jax.vmap(lambda x: lax.psum(x, "i"), axis_name="i"),
    scan=lambda x: lax.scan(f=step, init=0, xs=x, reverse=True),
    scan_of_nothing=lambda x: lax.scan(step, x, length=2),
    scan_of_box=lambda x: lax.scan(step, 0, Box(x)),
    map=lambda x: lax.map(jnp.sin, xs=x, batch_size=3),
    map_of_box=lambda x: lax.map(lambda box: box, Box(x)),
    while_loop=lambda x: lax.while_loop(lambda x: x.sum() > 9, lambda x: x - 1, x),
    switch=lambda x: lax.switch(1, [jnp.sin, jnp.cos], x),
    associative_scan=lambda x: lax.associative_scan(jnp.add, elems=x, axis=1),
    shard_map=mapped,
    shard_map_of_constant=lambda x: mapped(floats(4), "x"),
    constraint=lambda x: lax.with_sharding_constraint(x, shardings=constraint()),
    struct_equality=lambda x: (jax.eval_shape(jnp.sin, x) == f32(4, 4), f32(4) == "text"),
    pallas_view=viewed,
    vmap_of_pallas=lambda x: jax.vmap(viewed)(jnp.stack([x, x])),
    ref=written,
    broadcast=lambda x: jnp.broadcast_arrays(x, x[0], 1),
    indexing=lambda x: (x[1:, None], x[INDICES], x.at[INDICES, 0].add(1)),
    roll=lambda x: jnp.roll(a=x, shift=(1, 2), axis=(0, 1)),
    repeat=lambda x: jnp.repeat(x, repeats=2),
    bincount=lambda x: jnp.bincount(INDICES, weights=x[0], length=4),
    cumsum=jnp.cumsum,
    searchsorted=lambda x: jnp.searchsorted(x[0], x),
    nonzero=lambda x: jnp.nonzero(x, size=3),
    empty_array=lambda x: x[:0],
    attention=partial(attend, local_window_size=1),
    one_hot=lambda x: jax.nn.one_hot(INDICES, 4, axis=0),
    normal=lambda x: random.normal(key(), (1, 4), out_sharding=whole()),
    bernoulli=lambda x: random.bernoulli(key(), x),
    dirichlet=lambda x: jax.eval_shape(random.dirichlet, key(), x).shape,
    multivariate_normal=lambda x: random.multivariate_normal(key(), x[0], jnp.eye(4)),
    wrap_key=lambda x: random.key_data(random.wrap_key_data(np.zeros(2, np.uint32))),
    categorical=lambda x: random.categorical(key(), x),
    permutation=lambda x: random.permutation(key(), x, axis=1),
    symbolic_shapes=symbolic(lambda x: lax.map(jnp.cumsum, jnp.roll(x, 1, 0))),
)

MISTAKES = dict(
    shapes=lambda x: lax.add(x, x[:3]),
    no_abstract_eval=lambda x: jax.eval_shape(Primitive("bare").bind, x),
    jvp_tangent=lambda x: jax.jvp(jnp.sin, (x,), (x[0],)),
    jvp_string=lambda x: jax.jvp(jnp.sin, (x,), ("text",)),
    linearize_count=lambda x: jax.linearize(jnp.sin, x)[1](x, x),
    linearize_keyword=lambda x: jax.linearize(jnp.sin, x)[1](x=x),
    vjp_seed=lambda x: jax.vjp(jnp.sin, x)[1](x[0]),
    vjp_string=lambda x: jax.vjp(jnp.sin, x)[1]("text"),
    transpose_seed=lambda x: jax.linear_transpose(jnp.transpose, x)([x]),
    transpose_of_nothing=lambda x: jax.linear_transpose(),
    transpose_of_none=lambda x: jax.linear_transpose(None, x),
    transpose_of_string=lambda x: jax.linear_transpose(lambda x: "text", x),
    transpose_of_branch=lambda x: jax.linear_transpose(lambda x: x if x[0, 0] else -x, x),
    custom_jvp_single=custom_jvp(lambda xs, ts: xs[0]),
    custom_jvp_shape=custom_jvp(lambda xs, ts: (xs[0], ts[0][0])),
    custom_jvp_string=custom_jvp(lambda xs, ts: (xs[0], "text")),
    custom_vjp_forward=custom_vjp(forward=lambda x: [x]),
    custom_vjp_backward=custom_vjp(backward=lambda _, g: (g, g)),
    vmap_sizes=lambda x: jax.vmap(jnp.add)(x, x[:3]),
    vmap_string=lambda x: jax.vmap(jnp.sin)("text"),
    scan_carry=lambda x: lax.scan(lambda c, x: (x, x), 0, x),
    scan_scalar=lambda x: lax.scan(step, 0, 1),
    scan_string=lambda x: lax.scan(step, 0, "text"),
    scan_too_few=lambda x: lax.scan(step),
    scan_too_many=lambda x: lax.scan(step, *range(9)),
    map_string=lambda x: lax.map(jnp.sin, "text", batch_size=2),
    map_too_many=lambda x: lax.map(jnp.sin, x, 2),
    cond_types=lambda x: lax.cond(True, lambda: x, lambda: x[0]),
    associative_scan_function=lambda x: lax.associative_scan(None, x),
    associative_scan_too_few=lambda x: lax.associative_scan(jnp.add),
    shard_map_rank=lambda x: mapped(x, None, None, "x"),
    shard_map_string=lambda x: mapped("text"),
    constraint_string=lambda x: lax.with_sharding_constraint(x, "text"),
    constraint_tree=lambda x: lax.with_sharding_constraint(x, [P(), P()]),
    constraint_too_few=lambda x: lax.with_sharding_constraint(x),
    sharding_axis=lambda x: NamedSharding(make_mesh(auto=XY), P("z")),
    sharding_of_none=lambda x: NamedSharding(None, P("x")),
    pallas_block=lambda x: pl.pallas_call(print, f32(4), in_specs=[pl.BlockSpec((1,))])(x),
    ref_index=partial(written, index=(0, 0, 0)),
    broadcast=lambda x: jnp.broadcast_to(x, (3, 3)),
    index_string=lambda x: x["text"],
    update_shape=lambda x: x.at[INDICES].set(x[:3]),
    roll_axis=lambda x: jnp.roll(x, 1, 2),
    roll_too_many=lambda x: jnp.roll(x, 1, 0, 0),
    roll_traced_axis=lambda x: jax.jit(jnp.roll)(x, 1, 0),
    repeat_none=lambda x: jnp.repeat(None, 2),
    repeat_too_many=lambda x: jnp.repeat(x, 2, 0, 8),
    bincount_weights=lambda x: jnp.bincount(INDICES, x, length=4),
    bincount_keyword=lambda x: jnp.bincount(INDICES, size=4),
    bincount_traced=lambda x: jax.jit(jnp.bincount)(INDICES),
    cumsum_string=lambda x: jnp.cumsum("text"),
    searchsorted_rank=lambda x: jnp.searchsorted(x, x),
    nonzero_size=lambda x: jax.jit(jnp.nonzero)(x),
    attention_heads=lambda x: jax.nn.dot_product_attention(x, x[:3], x[:3]),
    attention_too_few=lambda x: jax.nn.dot_product_attention(x),
    attention_without_cudnn=lambda x: attend(x.astype(jnp.bfloat16), implementation="cudnn"),
    one_hot_axis=lambda x: jax.nn.one_hot(INDICES, 4, axis=5, out_sharding=whole()),
    sampler_shape=lambda x: random.bits(key(), 1.5, out_sharding=whole()),
    bernoulli_shape=lambda x: random.bernoulli(key(), x, (3,)),
    dirichlet_scalar=lambda x: random.dirichlet(key(), 1.0),
    multivariate_normal_rank=lambda x: random.multivariate_normal(key(), x[0], x[0]),
    wrap_key_shape=lambda x: random.wrap_key_data(np.zeros(3, np.uint32)),
    categorical_axis=lambda x: random.categorical(key(), x, axis=3),
    permutation_float=lambda x: random.permutation(key(), 1.5),
)


def traced(fn):
    """The jaxpr and the module."""
    program = jax.jit(fn).trace(f32(4, 4))
    return f"{program.jaxpr}\n{program.lower().as_text()}"


def without_a_mesh(fn):
    return traced(fn)


def on_auto_axes(fn):
    with jax.set_mesh(make_mesh(auto=XY)):
        return traced(fn)


def on_manual_axes(fn):
    with jax.set_mesh(make_mesh(auto=XY)):
        return traced(jax.shard_map(fn, in_specs=P(), out_specs=P(), check_vma=False))


def eagerly(fn):
    results = fn(jnp.asarray(floats(4, 4)))
    return repr([np.asarray(leaf) for leaf in jax.tree.leaves(results)])


def outcome(run, fn):
    """What a run gives, or its error."""
    try:
        text = run(fn)
    except Exception as error:
        text = f"Raised {type(error).__name__}: {error}"
    return re.sub(r"0x[0-9a-f]+", "0x", text)


class HookTest(parameterized.TestCase):
    maxDiff = 2000

    def check(self, fn):
        """Requires the same outcomes on and off, and returns the one on Auto axes."""
        runs = (on_auto_axes, on_manual_axes, without_a_mesh, eagerly)
        off, on = off_and_on(lambda: [outcome(run, fn) for run in runs])
        for run, expected, found in zip(runs, off, on, strict=True):
            self.assertEqual(expected, found, run.__name__)
        return off[0]

    @parameterized.named_parameters(PROGRAMS.items())
    def test_same_program(self, fn):
        self.assertNotStartsWith(self.check(fn), "Raised")

    @parameterized.named_parameters(MISTAKES.items())
    def test_same_error(self, fn):
        self.assertStartsWith(self.check(fn), "Raised")


if __name__ == "__main__":
    absltest.main()
