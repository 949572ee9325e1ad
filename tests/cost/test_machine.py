"""The built-in machines, and those that are measured."""

import dataclasses
import os
import pathlib
import socket
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import jax
import numpy as np
import pytest
from absl.testing import parameterized

import sharding_rules
from sharding_rules import Machine
from sharding_rules.cost import devices
from sharding_rules.ir.strategy import Transfer
from tests.helpers import ROOT, python

WORKER = """
import sys, jax, sharding_rules
jax.config.update("jax_num_cpu_devices", 1)
address = f"127.0.0.1:{sys.argv[2]}"
jax.distributed.initialize(
    address, 2, int(sys.argv[1]), cluster_detection_method="deactivate",
    coordinator_bind_address=address,
)
machine = sharding_rules.Machine.measure(jax.make_mesh((2,), ("x",)), progress=False)
open(sys.argv[3], "w").write(repr(machine))
"""


def parsed(text):
    return eval(text, vars(sharding_rules))


class NamedTest(parameterized.TestCase):
    @parameterized.parameters(
        ("cpu", "cpu"), ("TPU v4", "v4"), ("TPU v5 lite", "v5e"), ("TPU v5", "v5p"),
        ("TPU v6 lite", "v6e"), ("TPU7x", "tpu7x"), ("NVIDIA A100-SXM4-80GB", "a100"),
        ("NVIDIA A100-SXM4-40GB", "a100-40gb"), ("NVIDIA H100 80GB HBM3", "h100"),
        ("NVIDIA H200", "h200"), ("NVIDIA B200", "b200"), ("NVIDIA GB200", "gb200"),
        ("NVIDIA L4", "l4"), ("AMD Instinct MI300X", "mi300x"), (None, "v5p"),
    )  # fmt: skip
    def test_the_machine_of_a_device(self, kind, name):
        self.assertEqual(machine := Machine.of_device(kind), Machine.named(name))
        self.assertEqual(parsed(repr(machine)), machine)

    @parameterized.parameters(
        ("NVIDIA L40S", "h100"), ("NVIDIA H100 PCIe", "h100"), ("TPU v3", "v5p")
    )
    def test_another_stands_in_for_an_unknown_device(self, kind, name):
        machine = Machine.of_device(kind)
        self.assertEqual((machine.name, machine.stands_in_for), (name, kind))

    @parameterized.parameters(
        ("efficiency", 1.5), ("overlap", -1), ("rates", {"fp8": 2}), ("torus", 3),
        ("host_link", 1e9), ("host_memory", 0),
    )  # fmt: skip
    def test_a_bad_field_is_named(self, field, value):
        with self.assertRaisesRegex(ValueError, f"A Machine's {field} must be"):
            dataclasses.replace(Machine.named("h100"), **{field: value})

    @parameterized.named_parameters(
        ("two_slices", "v5p", 4, 4),
        ("a_host_smaller_than_the_machines", "h100", 4, 4),
        ("devices_for_compiling_all_say_slice_0", "h100", 8, 16),
    )
    def test_the_devices_and_the_machine_say_where_a_host_ends(self, machine, width, slice_size):
        chips = [
            SimpleNamespace(platform="any", id=i, slice_index=i // slice_size)
            for i in range(2 * width)
        ]
        mesh = jax.sharding.AbstractMesh((2, width), ("x", "y"))
        real = SimpleNamespace(
            devices=np.reshape(chips, (2, width)), empty=False, axis_sizes=(2, width),
            axis_names=mesh.axis_names,
        )  # fmt: skip
        with sharding_rules.mode("resolve", machine=machine):
            model = devices.cost_model(mesh, real)
        across, within = (model.communication([Transfer("all-gather", (a,), 1e9)]) for a in "xy")
        self.assertAlmostEqual(across, 1e9 / model.machine.network.bandwidth, 3)
        self.assertLess(within, across / 8)


class MeasuredTest(parameterized.TestCase):
    @pytest.mark.slow
    def test_the_command_prints_python_and_draws_its_progress(self):
        env = {**os.environ, "JAX_NUM_CPU_DEVICES": "2"}
        run = python("-m", "sharding_rules", "measure", "x=2", "y=1", env=env)
        machine = parsed(run.stdout)
        self.assertEqual((machine.name, list(machine.axes)), ("cpu, measured", ["x"]))
        self.assertIn("[####################] done", run.stderr)

    @pytest.mark.slow
    def test_two_processes_agree(self):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = str(probe.getsockname()[1])
        folder = pathlib.Path(self.enter_context(tempfile.TemporaryDirectory()))
        commands = ([sys.executable, "-c", WORKER, i, port, folder / i] for i in "01")
        workers = [subprocess.Popen(command, cwd=ROOT) for command in commands]
        for worker in workers:
            self.addCleanup(worker.kill)
        self.assertEqual([worker.wait(300) for worker in workers], [0, 0])
        first, second = (parsed((folder / i).read_text()) for i in "01")
        self.assertEqual(first, second)
        self.assertEqual(list(first.axes), ["x"])

    def test_an_abstract_mesh_is_refused(self):
        with self.assertRaisesRegex(TypeError, "needs a Mesh of real devices"):
            Machine.measure(jax.sharding.AbstractMesh((2,), ("x",)))
