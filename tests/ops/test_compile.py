import json
import os
import subprocess
import sys

import pytest

pytest.importorskip("triton")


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
    command = [sys.executable, "-m", "tests.ops.compile_kernels", str(capability), str(shared_memory)]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    run = subprocess.run(command, env=environment, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    shared_bytes = json.loads(run.stdout)
    assert len(shared_bytes) == {80: 24, 89: 25, 90: 27}[capability]
    assert max(shared_bytes.values()) <= shared_memory, shared_bytes
