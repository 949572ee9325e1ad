"""The built-in machines, and those that are measured."""

import dataclasses
import os
from types import SimpleNamespace
from unittest import mock

import jax
import numpy as np
import pytest
from absl.testing import parameterized

import sharding_rules
from sharding_rules import Machine
from sharding_rules.cost import devices, measuring
from sharding_rules.ir.strategy import Transfer
from tests.helpers import JOIN, JOINING, in_two_processes, python

WORKER = """
import sharding_rules
mesh = sharding_rules.make_mesh((2, 2), ("x", "y"))
print(sharding_rules.Machine.measure(mesh, progress=False))
"""


def parsed(text):
    return eval(text[text.index("Machine(") :], vars(sharding_rules))


class NamedTest(parameterized.TestCase):
    @parameterized.parameters(
        ("cpu", "cpu"), ("TPU v4", "v4"), ("TPU v5 lite", "v5e"), ("TPU v5", "v5p"),
        ("TPU v6 lite", "v6e"), ("TPU7x", "tpu7x"), ("NVIDIA A100-SXM4-80GB", "a100"),
        ("NVIDIA A100-SXM4-40GB", "a100-40gb"), ("NVIDIA H100 80GB HBM3", "h100"),
        ("NVIDIA H200", "h200"), ("NVIDIA B200", "b200"), ("NVIDIA GB200", "gb200"),
        ("NVIDIA L4", "l4"), ("AMD Instinct MI300X", "mi300x"), (None, "v5p"),
        ("NVIDIA H200 141GB HBM3e", "h200"), ("TPU7", "tpu7x"),
    )  # fmt: skip
    def test_the_machine_of_a_device(self, kind, name):
        self.assertEqual(machine := Machine.of_device(kind), Machine.named(name))
        self.assertEqual(parsed(repr(machine)), machine)

    @parameterized.parameters(
        ("NVIDIA L40S", "h100"), ("NVIDIA H100 PCIe", "h100"), ("TPU v3", "v5p"),
        ("NVIDIA H200 NVL", "h200"), ("NVIDIA GH200 480GB", "h100"), ("TPU8t", "tpu7x"),
    )  # fmt: skip
    def test_another_stands_in_for_an_unknown_device(self, kind, name):
        machine = Machine.of_device(kind)
        self.assertEqual((machine.name, machine.stands_in_for), (name, kind))

    @parameterized.parameters(
        ("v5p", 1, 2), ("v6e", 1, 2), ("tpu7x", 2, 1), ("a100", 1, 2), ("h100", 2, 2)
    )
    def test_fp8_and_int8_have_their_own_rates(self, name, *expected):
        def seconds(dtype):
            x = jax.ShapeDtypeStruct((2**16, 2**16), dtype)
            return sharding_rules.explain(jax.lax.dot, x, x).seconds

        with sharding_rules.mode("resolve", machine=name):
            gains = [seconds("bfloat16") / seconds(dtype) for dtype in ("float8_e4m3fn", "int8")]
        np.testing.assert_allclose(gains, expected, rtol=0.03)

    def test_one_rate_may_stand_for_both_dtypes_of_8_bits(self):
        machine = dataclasses.replace(Machine.named("cpu"), rates={"8bit": 2, "int8": 4})
        self.assertEqual([machine.rate(k) / machine.flops for k in ("fp8", "int8")], [2, 4])

    @parameterized.parameters(
        ("efficiency", 1.5), ("overlap", -1), ("rates", {"fp4": 2}), ("torus", 3),
        ("host_link", 1e9), ("host_memory", 0), ("trip_seconds", -1), ("overlap_flags", 1),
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
        runs = in_two_processes("-c", JOINING + WORKER, JOIN, devices=2)
        first, second = (parsed(run.stdout) for run in runs)
        self.assertEqual(first, second)
        self.assertEqual(first.axes, {"x": first.network, "y": first.link})
        self.assertEqual(first.host_size, 2)

    @pytest.mark.slow
    def test_the_command_joins_two_hosts_and_names_no_axis(self):
        first, second = in_two_processes(
            "-m", "sharding_rules", "measure", "--distributed", JOIN, devices=2
        )
        machine = parsed(first.stdout)
        self.assertEqual((machine.axes, machine.host_size), ({}, 2))
        self.assertNotEqual(machine.network, machine.link)
        self.assertNotIn("Machine", second.stdout)

    def test_what_is_not_timed_is_the_built_in_machines(self):
        timed = {"flops": 1e14, "rates": {"float32": 0.5}}
        chip = SimpleNamespace(device_kind="NVIDIA A100-SXM4-80GB")
        with mock.patch.object(measuring, "figures", return_value=timed):
            machine = Machine.measure(SimpleNamespace(devices=np.array([chip])))
        nominal = Machine.named("a100")
        self.assertEqual(machine.host_link, nominal.host_link)
        self.assertEqual(machine.overlap_flags, nominal.overlap_flags)
        self.assertEqual([machine.rate(kind) for kind in (None, "int8")], [1e14, 2e14])

    def test_an_abstract_mesh_is_refused(self):
        with self.assertRaisesRegex(TypeError, "needs a Mesh of real devices"):
            Machine.measure(jax.sharding.AbstractMesh((2,), ("x",)))
