"""vLLM's module names resolve in every way in which Python imports a module."""

import importlib
import subprocess
import sys

import pytest

import relight
from relight.dropin.names import MODULE_ALIASES

# Each alias is imported with none of the package's modules loaded, since an earlier import could hide a fault.
SCRIPT = """
import importlib.util, sys
for alias in sys.argv[1:]:
    name = f"relight.{alias}"
    parent, _, last = name.rpartition(".")
    for code in [
        f"import {name}; found = {name}.StartupError",
        f"import {name} as module; found = module.StartupError",
        f"from {name} import StartupError as found",
        f"from {parent} import {last}; found = {last}.StartupError",
    ]:
        for loaded in [each for each in sys.modules if each.partition(".")[0] == "relight"]:
            del sys.modules[loaded]
        exec(code, scope := {})
        assert scope["found"] is sys.modules["relight"].StartupError, code
    assert importlib.util.find_spec(name).name == name
assert "torch" not in sys.modules
"""


@pytest.mark.parametrize("code", ["from relight import LLM, AsyncLLM", "import relight.cli, relight.server.app"])
def test_an_engine_is_launched_before_the_slow_imports(code):
    """The front imports these once its children are importing theirs, so that the two overlap."""
    script = f"{code}; import sys; print(sys.modules.keys() & {{'torch', 'transformers'}})"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


def test_each_way_to_import_an_alias():
    result = subprocess.run([sys.executable, "-c", SCRIPT, *MODULE_ALIASES], capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")


def test_an_alias_has_the_public_names_and_no_others():
    assert relight.sampling_params.SamplingParams is relight.SamplingParams
    module = importlib.import_module("relight.v1.engine.async_llm")
    assert (module.AsyncLLM, module.__all__) == (relight.AsyncLLM, relight.__all__)
    with pytest.raises(AttributeError, match=r"'relight\.v1\.engine\.async_llm' has no attribute 'EngineCore'"):
        _ = module.EngineCore
    with pytest.raises(ModuleNotFoundError, match=r"relight\.v1\.worker"):
        importlib.import_module("relight.v1.worker")
