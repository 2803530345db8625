import os

import pytest


@pytest.fixture(autouse=True)
def _no_variables_of_vllm(monkeypatch):
    for name in [name for name in os.environ if name.startswith("VLLM_")]:
        monkeypatch.delenv(name)
