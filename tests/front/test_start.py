"""What an engine must not spend its start on."""

import pytest

from relight import LLM, SamplingParams


@pytest.mark.parametrize(("device", "ranks"), [("cpu", 2), pytest.param("cuda", 1, marks=pytest.mark.gpu)])
def test_an_engine_does_not_import_sympy(tiny, tmp_path, hook, monkeypatch, device, ranks):
    """Some of torch's operations on meta tensors do, which takes half a second."""
    modules = tmp_path / "modules"
    hook.install(monkeypatch)
    hook.arm(f"import pathlib, sys; pathlib.Path({str(modules)!r}).write_text(' '.join(sys.modules)); disarm()")
    with LLM(tiny, device=device, tensor_parallel_size=ranks, load_format="dummy", kv_cache_tokens=256) as llm:
        llm.generate([1], SamplingParams(max_tokens=1), use_tqdm=False)
    assert {"torch", "sympy"} & set(modules.read_text().split()) == {"torch"}
