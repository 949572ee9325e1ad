"""Runs tests in eight processes of one device each, which may share a GPU.

    python -m tests.processes [--seconds S] PYTEST_ARGUMENTS

Collectives are NCCL's, over loopback, and the kernels are cuDNN's, cuSOLVER's and cuFFT's. With no
GPU the processes use the CPU. In each of them this module is a plugin of pytest's.
"""

import argparse
import collections
import faulthandler
import itertools
import json
import os
import pathlib
import pickle
import socket
import subprocess
import sys
import tempfile
import time
from unittest import mock

import numpy as np
import pytest

COUNT, SECONDS_A_TEST = 8, 90

ENVIRONMENT = {
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "XLA_FLAGS": "--xla_backend_optimization_level=2 --xla_gpu_shard_autotuning=false "
    "--xla_gpu_autotune_level=0 --xla_gpu_enable_triton_gemm=false",
    "JAX_DEFAULT_MATMUL_PRECISION": "highest",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_MAX_NCHANNELS": "1",
    "NCCL_NVLS_ENABLE": "0",
    **dict.fromkeys(["NCCL_P2P_DISABLE", "NCCL_SHM_DISABLE", "NCCL_IB_DISABLE"], "1"),
}


def pytest_addoption(parser):
    parser.addoption("--process", type=json.loads)


def pytest_configure(config):
    import jax

    process = config.option.process
    jax.config.update("jax_num_cpu_devices", 1)
    jax.distributed.initialize(
        process["address"], COUNT, process["index"], local_device_ids=[0],
        cluster_detection_method="deactivate", coordinator_bind_address=process["address"],
    )  # fmt: skip


def pytest_collection_modifyitems(config, items):
    done = json.loads(pathlib.Path(config.option.process["folder"], "done.json").read_text())
    items[:] = [item for item in items if item.nodeid not in done]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if call.when == "setup" and report.passed:
        _record(item, "crashed", "")  # until it is known to have ended
    elif call.when == "call" or not report.passed:
        _record(item, report.outcome, report.longreprtext)
    return report


def _record(item, outcome, detail):
    process = item.config.option.process
    with pathlib.Path(process["folder"], f"{process['index']}.jsonl").open("a") as log:
        print(json.dumps([item.nodeid, outcome, detail]), file=log)


@pytest.fixture(autouse=True)
def readable_arrays(request):
    """NumPy reads an array of several processes, through the coordinator and not a collective."""
    import jax
    from jax._src import array, distributed
    from jax.experimental import multihost_utils

    read, client, turns = (
        array.ArrayImpl.__array__,
        distributed.global_state.client,
        itertools.count(),
    )

    def assembled(self, dtype=None, **options):
        if self.is_fully_addressable:
            return read(self, dtype, **options)
        key, whole = f"{request.node.nodeid} {next(turns)}", np.zeros(self.shape, self.dtype)
        for shard in self.addressable_shards:
            block = pickle.dumps((shard.index, np.asarray(shard.data)))
            client.key_value_set_bytes(f"{key} {jax.process_index()}", block)
        # A process reads its own replica last, so each replica is checked by some process.
        owners = {device.process_index for device in self.sharding.device_set}
        for owner in sorted(owners, key=jax.process_index().__eq__):
            block = client.blocking_key_value_get_bytes(f"{key} {owner}", 1000 * SECONDS_A_TEST)
            index, whole[index] = pickle.loads(block)
        return np.asarray(whole, dtype)

    faulthandler.dump_traceback_later(SECONDS_A_TEST, exit=True, file=sys.__stderr__)
    with (
        mock.patch.object(array.ArrayImpl, "__array__", assembled),
        mock.patch.object(multihost_utils, "assert_equal"),  # a collective in every device_put
    ):
        yield
    faulthandler.cancel_dump_traceback_later()


def _outcomes(folder):
    """The worst outcome of each test in any process, with its traceback."""
    found, order = {}, ["skipped", "passed", "crashed", "failed"]
    for log in folder.glob("*.jsonl"):
        own = {name: rest for name, *rest in map(json.loads, log.read_text().splitlines())}
        for name, outcome in own.items():
            found[name] = max(found.get(name, outcome), outcome, key=lambda o: order.index(o[0]))
    return found


def _attempt(folder, arguments, deadline):
    """Runs the tests that have no outcome yet. Returns whether a process died."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    (folder / "done.json").write_text(json.dumps(_outcomes(folder)))

    def start(index):
        process = json.dumps({"address": address, "index": index, "folder": str(folder)})
        command = [
            sys.executable,
            "-m",
            "pytest",
            "-p",
            "tests.processes",
            "-p",
            "no:cacheprovider",
        ]
        command += [f"--process={process}", "-sq", "--tb=short", "-m", "", *arguments]
        # NCCL refuses two ranks on one GPU of one host.
        environment = os.environ | ENVIRONMENT | {"NCCL_HOSTID": f"process{index}"}
        with (folder / f"{index}.log").open("w") as log:
            return subprocess.Popen(command, env=environment, stdout=log, stderr=log)

    processes, dead = list(map(start, range(COUNT))), []
    while time.time() < deadline and not dead and None in (codes := [p.poll() for p in processes]):
        time.sleep(0.5)
        dead = [index for index, code in enumerate(codes) if code and _has_died(folder, index)]
    for process in processes:
        process.kill()
        process.wait()
    for index in dead[:1]:
        print((folder / f"{index}.log").read_text()[-6000:], flush=True)
    return bool(dead)


def _has_died(folder, index):
    return "short test summary info" not in (folder / f"{index}.log").read_text()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=3600, help="stop after so long")
    options, arguments = parser.parse_known_args()
    deadline, outcomes = time.time() + options.seconds, {}
    with tempfile.TemporaryDirectory() as folder:
        while True:
            has_died = _attempt(pathlib.Path(folder), arguments, deadline)
            before, outcomes = outcomes, _outcomes(pathlib.Path(folder))
            if not has_died or outcomes == before:
                break
    for name, (outcome, detail) in outcomes.items():
        print(outcome, name, *[f"\n{detail}"] * (outcome == "failed"))
    tally = collections.Counter(outcome for outcome, _ in outcomes.values())
    print(dict(tally), *["and then the time was up"] * (time.time() > deadline))
    return not tally["passed"] or bool(tally["failed"] or tally["crashed"])


if __name__ == "__main__":
    sys.exit(main())
