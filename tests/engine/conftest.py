import pytest

from relight.engine.runner.forward import Forward


@pytest.fixture
def passes(monkeypatch):
    """The inputs of all forward passes."""
    inputs, run = [], Forward.run
    monkeypatch.setattr(
        Forward, "run", lambda forward, host_input: inputs.append(host_input) or run(forward, host_input)
    )
    return inputs
