"""Classifies a photograph at high resolution with the pretrained microsoft/resnet-50.

The network is plain one-device JAX. The photograph's rows are sharded over 8 devices, and the
logits and the input gradient are compared with one device's.
"""

import argparse
import json
import sys

import jax
import numpy as np
from huggingface_hub import hf_hub_download
from jax import P, lax
from jax.sharding import AxisType
from PIL import Image, ImageOps
from safetensors.numpy import load_file
from sklearn.datasets import load_sample_image

import sharding_rules
import sharding_rules.install

jax.config.update("jax_num_cpu_devices", 8)

MODEL, DEPTHS = "microsoft/resnet-50", (3, 4, 6, 3)
MEAN, STD = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def conv_norm(weights, name, x, stride=1):
    kernel = weights[f"{name}.convolution.weight"]
    padding = [(kernel.shape[2] // 2,) * 2] * 2
    x = lax.conv_general_dilated(
        x, kernel, (stride,) * 2, padding, dimension_numbers=("NHWC", "OIHW", "NHWC")
    )
    scale, bias, mean, variance = (
        weights[f"{name}.normalization.{part}"]
        for part in ("weight", "bias", "running_mean", "running_var")
    )
    return (x - mean) * (scale * lax.rsqrt(variance + 1e-5)) + bias


def resnet50(weights, x):
    x = jax.nn.relu(conv_norm(weights, "resnet.embedder.embedder", x, 2))
    x = lax.reduce_window(
        x, -np.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), [(0, 0), (1, 1), (1, 1), (0, 0)]
    )
    for stage, depth in enumerate(DEPTHS):
        for index in range(depth):
            name, stride = (
                f"resnet.encoder.stages.{stage}.layers.{index}",
                2 if stage and not index else 1,
            )
            y = jax.nn.relu(conv_norm(weights, f"{name}.layer.0", x))
            y = jax.nn.relu(conv_norm(weights, f"{name}.layer.1", y, stride))
            y = conv_norm(weights, f"{name}.layer.2", y)
            x = jax.nn.relu(y + (x if index else conv_norm(weights, f"{name}.shortcut", x, stride)))
    return x.mean((1, 2)) @ weights["classifier.1.weight"].T + weights["classifier.1.bias"]


@jax.jit
def classify(weights, image):
    """The logits, and the gradient of the largest with respect to the image."""
    logits, pull_back = jax.vjp(lambda x: resnet50(weights, x)[0], image)
    return logits, pull_back(jax.nn.one_hot(logits.argmax(), len(logits)))[0]


def load_image(path, size):
    try:
        photo = Image.open(path) if path else Image.fromarray(load_sample_image("china.jpg"))
        photo = ImageOps.fit(ImageOps.exif_transpose(photo).convert("RGB"), (size, size))
    except OSError as error:
        sys.exit(f"Cannot read the photograph: {error}")
    return (np.asarray(photo, np.float32)[None] / 255 - MEAN) / STD


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("photo", nargs="?", help="by default, scikit-learn's sample of a pagoda")
    parser.add_argument(
        "--size", type=int, default=512, help="the side in pixels, a multiple of 256"
    )
    options = parser.parse_args()
    if options.size <= 0 or options.size % 256:
        parser.error("--size must be a multiple of 256, so that the last layer's rows divide by 8")
    image = load_image(options.photo, options.size)
    weights = load_file(hf_hub_download(MODEL, "model.safetensors"))
    weights = {name: value for name, value in weights.items() if value.ndim}
    with open(hf_hub_download(MODEL, "config.json")) as config:
        names = json.load(config)["id2label"]

    print(f"{'MiB per device':20}{'peak memory':>12}{'scratch':>10}{'received':>10}")
    results = {}
    for label, count, kind in (
        ("one device", 1, AxisType.Auto),
        ("Auto axes", 8, AxisType.Auto),
        ("sharding_rules", 8, AxisType.Explicit),
    ):
        with jax.set_mesh(
            jax.make_mesh((count,), ("rows",), (kind,), devices=jax.devices()[:count])
        ):
            args = jax.device_put(weights, P()), jax.device_put(image, P(None, "rows"))
            program = sharding_rules.explain(classify, *args, compiled=True).compiled
            sizes = [
                size / 2**20
                for size in (program.peak_memory, program.scratch_memory, program.bytes)
            ]
            print("{:20}{:12.1f}{:10.1f}{:10.1f}".format(label, *sizes), flush=True)
            if label != "Auto axes":
                results[label] = jax.device_get(classify(*args))

    logits = results["sharding_rules"][0]
    print()
    for index in np.argsort(-logits)[:3]:
        print(f"{jax.nn.softmax(logits)[index]:6.1%}  {names[str(index)]}")
    errors = [
        np.linalg.norm(a - b) / np.linalg.norm(b)
        for a, b in zip(results["sharding_rules"], results["one device"], strict=True)
    ]
    print(
        "\nRelative difference from one device: logits {:.1e}, input gradient {:.1e}".format(
            *errors
        )
    )
    # Rounding can flip a ReLU that is near zero, which shows in the gradient.
    if errors[0] > 1e-4 or errors[1] > 1e-2:
        sys.exit("The results differ.")


if __name__ == "__main__":
    main()
