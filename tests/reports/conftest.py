"""The reports of docs/reports.md. Each user's flags stay as they were, so the machine is made small from outside."""

import pytest

from tests.support.faults import Hook
from tests.support.processes import RELIGHT, Server


class Machine:
    """It has no GPU, and its cache holds one sequence of the full length."""

    def __init__(self, folder):
        self.hook = Hook(folder)
        own_ray = {"RAY_ADDRESS": "", "HOME": str(folder)}  # Ray keeps a token there
        self.env = self.hook.env | own_ray | {"CUDA_VISIBLE_DEVICES": "", "RELIGHT_TEST_SMALL_MACHINE": "1"}

    def serve(self, flags, *more, program=(*RELIGHT, "serve")):
        return Server(command=[*program, *flags.split(), *more, "--port=0"], env=self.env)


@pytest.fixture
def machine(tmp_path):
    return Machine(tmp_path)
