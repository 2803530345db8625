import json
import os
import subprocess
import sys

import pytest

pytest.importorskip("triton")


def compile_kernels(pytestconfig, capability, shared_memory, *flags):
    command = [sys.executable, "-m", "tests.ops.compile_kernels", str(capability), str(shared_memory), *flags]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    run = subprocess.run(command, env=environment, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    shared_bytes = json.loads(run.stdout)
    assert max(shared_bytes.values()) <= shared_memory, shared_bytes
    return shared_bytes


@pytest.mark.parametrize(
    ("capability", "shared_memory"),
    [
        pytest.param(80, 163 * 1024, marks=pytest.mark.slow),
        pytest.param(89, 99 * 1024, marks=pytest.mark.slow),
        (90, 227 * 1024),
    ],
    ids=["A100", "L40", "H100"],
)
def test_the_kernels_compile_and_fit_in_shared_memory(capability, shared_memory, pytestconfig):
    shared_bytes = compile_kernels(pytestconfig, capability, shared_memory)
    assert len(shared_bytes) == {80: 30, 89: 31, 90: 37}[capability]


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_every_tile_that_dequantizes_waits_and_keeps_the_order_of_sums_on_an_h100(pytestconfig):
    shared_bytes = compile_kernels(pytestconfig, 90, 227 * 1024, "--every-tile")
    assert {"packed._packed_gemm_kernel", "streamed._streamed_gemm_kernel"} <= shared_bytes.keys()
