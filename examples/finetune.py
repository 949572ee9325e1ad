"""Fine-tunes SmolLM2-135M on 8 devices, moves it to another mesh, and generates text with it.

The model in llama.py has no sharding in it. Every sharding comes from `suggest`, and the losses
and the text are compared with one device's. Run it as `python -m examples.finetune`.
"""

import argparse
import pathlib
import tempfile
from functools import partial

import jax
import numpy as np
import orbax.checkpoint as ocp

import sharding_rules
import sharding_rules.install
from examples import llama

jax.config.update("jax_num_cpu_devices", 8)

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = (
    "A mesh is a grid of devices, and each of its axes has a name. "
    "A shard is the part of an array that one device holds. "
    "A halo is the edge of a neighbour's shard, which a window needs. "
)
PROMPT = "A shard is"


def pretrained():
    """SmolLM2's parameters, and its tokeniser's two directions."""
    # Imported here, so that --tiny needs none of them.
    from huggingface_hub import hf_hub_download
    from safetensors.flax import load_file
    from tokenizers import Tokenizer

    stored = load_file(hf_hub_download(MODEL, "model.safetensors"))
    names = {
        **{name: f"self_attn.{name}_proj" for name in "qkvo"},
        **{name: f"mlp.{name}_proj" for name in ("gate", "up", "down")},
        "attention_norm": "input_layernorm",
        "mlp_norm": "post_attention_layernorm",
    }

    def weight(name):
        return np.asarray(stored[f"model.{name}.weight"], np.float32)

    numbers = range(llama.SMOLLM2_135M.layers)
    layers = {
        ours: np.stack([weight(f"layers.{number}.{theirs}").T for number in numbers])
        for ours, theirs in names.items()
    }
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json")).compile()
    params = {"embed": weight("embed_tokens"), "norm": weight("norm"), "layers": layers}
    return params, lambda text: tokenizer.encode(text).ids, tokenizer.decode


def untrained():
    """A tiny model with random parameters, whose tokens are bytes."""
    rng = np.random.default_rng(0)
    params = jax.tree.map(
        lambda x: 0.3 * rng.standard_normal(x.shape, x.dtype), llama.shapes(llama.TINY)
    )
    return params, lambda text: list(text.encode()), lambda ids: bytes(ids).hex()


def train(config, params, batches, shardings):
    """Gives the parameters and the losses. `shardings` are those of the step's arguments."""
    params = jax.device_put(params, shardings[0])
    moments = jax.jit(llama.OPTIMISER.init, out_shardings=shardings[1])(params)
    step = jax.jit(
        partial(llama.train_step, config),
        out_shardings=(*shardings[:2], None),
        donate_argnums=(0, 1),
    )
    losses = []
    for batch in batches:
        params, moments, loss = step(params, moments, jax.device_put(batch, shardings[2]))
        losses.append(float(loss))
        print(f"step {len(losses)}: loss {loss:.4f}", flush=True)
    return params, losses


def restored(params, shardings):
    """`params`, saved with Orbax and read back with other shardings."""
    target = jax.tree.map(
        lambda x, sharding: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding),
        params,
        shardings,
    )
    with tempfile.TemporaryDirectory() as folder, ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(path := pathlib.Path(folder, "params"), params)
        checkpointer.wait_until_finished()
        return checkpointer.restore(path, target)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true", help="a random model, with no download")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--memory", type=float, default=800, help="MiB for each device")
    options = parser.parse_args()
    config = llama.TINY if options.tiny else llama.SMOLLM2_135M
    params, encode, decode = untrained() if options.tiny else pretrained()
    text, prompts = np.int32(encode(TEXT)), np.int32([encode(PROMPT)] * 2)
    starts = np.random.default_rng(0).integers(len(text), size=(options.steps, 2, 8, 1))
    batches = text.take(starts + np.arange(17), mode="wrap")
    suggest = partial(sharding_rules.suggest, memory_limit=options.memory * 2**20)
    generate = partial(llama.generate, config, 16)

    with jax.set_mesh(mesh := jax.make_mesh((2, 4), ("x", "y"))):
        moments = jax.eval_shape(llama.OPTIMISER.init, params)
        moments = jax.tree.map(lambda x: x.update(sharding=None), moments)
        step = partial(llama.train_step, config)
        found = suggest(step, params, moments, batches[0], mesh=mesh, donate_argnums=(0, 1))
        print(f"For training:\n{found}\n")
        trained, losses = train(config, params, batches, found.shardings)

    with jax.set_mesh(mesh := jax.make_mesh((4,), ("x",), devices=jax.devices()[:4])):
        found = suggest(generate, params, prompts, mesh=mesh)
        print(f"\nFor generating:\n{found}\n")
        trained = restored(trained, found.shardings[0])
        tokens = np.asarray(jax.jit(generate)(trained, jax.device_put(prompts, found.shardings[1])))
        print(f"{PROMPT}{decode(tokens[0].tolist())}\n\nOn one device:")

    trained, expected = train(config, params, batches, [None] * 3)
    np.testing.assert_allclose(losses, expected, rtol=1e-3)
    np.testing.assert_array_equal(tokens, jax.jit(generate)(trained, prompts))
    print("The losses and the text match one device's.")


if __name__ == "__main__":
    main()
