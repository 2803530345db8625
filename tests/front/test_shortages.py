"""Which failures of a start count as a lack of resources, and so make requests wait."""

import concurrent.futures
import ctypes
import errno
import sys
import tempfile
from unittest import mock

import pytest
import torch

from relight import LLM, SamplingParams, StartupError
from relight.core.errors import concerning_the_draft
from relight.core.options import EngineOptions
from relight.core.pinned import PinnedFile, Stamp, verify
from relight.core.shortages import is_shortage
from relight.engine import shared_memory
from relight.engine.startup import device, memory
from relight.engine.startup.rank_memory import RankMemory
from relight.front.checkpoint.config import describe_model
from relight.front.launch.local import LocalLauncher
from relight.front.supervise import starts
from tests.support.processes import wait_until

PLENTY = 2**40


def test_a_request_waits_while_new_engines_find_no_memory(tiny, hook, monkeypatch, caplog):
    hook.install(monkeypatch)
    monkeypatch.setattr(starts, "MAX_REFUSED_STARTS", 1)
    with LLM(tiny, device="cpu") as llm, concurrent.futures.ThreadPoolExecutor() as pool:
        hook.arm("raise SystemExit(1) if serving else torch.OutOfMemoryError('CUDA out of memory')", when="True")
        result = pool.submit(llm.generate, "a", SamplingParams(max_tokens=4, ignore_eos=True), use_tqdm=False)
        wait_until(lambda: "cannot start: CUDA out of memory" in caplog.text, 120)
        hook.disarm()
        assert len(result.result(120)[0].outputs[0].token_ids) == 4


@pytest.mark.parametrize(
    ("free", "settings", "refusal"),
    [
        ([1], {}, "the weights need"),
        ([PLENTY, 1], {}, "no memory is left for the KV cache"),
        ([PLENTY, 2**16], {"kv_cache_tokens": 2**20}, "a KV cache of .* does not fit"),
        ([PLENTY, 2**16], {"max_model_len": 256}, "max_model_len 256 does not fit"),
    ],
)
def test_the_memory_plans_refusals_are_shortages(tiny, monkeypatch, free, settings, refusal):
    options, spec = EngineOptions(str(tiny), device="cpu", **settings), describe_model(tiny)
    monkeypatch.setattr(memory, "free_memory", mock.Mock(side_effect=free))
    with pytest.raises(StartupError, match=refusal) as caught, concerning_the_draft("draft"):
        RankMemory(options, spec, device.choose_platform(options, spec, []), [])
    assert is_shortage(caught.value)


@pytest.mark.parametrize(("number", "expected"), [(errno.EMFILE, True), (errno.ENOENT, False)])
def test_a_file_that_cannot_be_read_is_judged_by_the_error_number_and_not_its_name(monkeypatch, number, expected):
    path = "/models/MemoryError/model.safetensors"
    monkeypatch.setattr(Stamp, "of", mock.Mock(side_effect=OSError(number, "it failed", path)))
    with pytest.raises(StartupError, match="cannot read") as caught:
        verify(PinnedFile(path, path, Stamp(0, 0, 0, 0), []))
    assert is_shortage(caught.value) == expected


@pytest.mark.parametrize(
    ("function", "status", "shortage", "cannot_share"),
    [
        ("cuMemAlloc_v2", 2, True, False),
        ("cuMemAlloc_v2", 1, False, False),
        ("cuIpcOpenMemHandle_v2", 2, True, False),
        ("cuIpcOpenMemHandle_v2", 801, False, True),
        ("cuIpcGetMemHandle", 801, False, True),
    ],
)
def test_only_a_refused_ipc_call_means_that_the_gpu_is_not_shared(
    monkeypatch, function, status, shortage, cannot_share
):
    monkeypatch.setattr(shared_memory, "_driver", lambda: mock.Mock(**{f"{function}.return_value": status}))
    with pytest.raises(StartupError, match=function) as caught:
        shared_memory._call(function, ctypes.c_uint64())
    assert (is_shortage(caught.value), isinstance(caught.value, shared_memory.SharingError)) == (shortage, cannot_share)


@pytest.mark.parametrize(("cause", "shortage"), [("out of memory", True), ("device(s) is/are busy", False)])
def test_a_context_that_finds_no_memory_was_not_refused(monkeypatch, cause, shortage):
    monkeypatch.setattr(torch.cuda, "set_device", mock.Mock(side_effect=RuntimeError(f"CUDA error: {cause}")))
    with pytest.raises(StartupError, match="cannot use GPU 0") as caught:
        device._create_context(torch.device("cuda", 0))
    assert (is_shortage(caught.value), isinstance(caught.value, device.NoContextError)) == (shortage, not shortage)


def test_a_missing_temporary_folder_is_a_shortage(monkeypatch, request):
    launcher = LocalLauncher(EngineOptions("model"), {})
    request.addfinalizer(launcher.close)
    monkeypatch.setattr(tempfile, "mkdtemp", mock.Mock(side_effect=OSError(errno.ENOENT, "No such file", "/tmp")))
    with pytest.raises(StartupError, match=r"cannot make a temporary folder .*TMPDIR") as caught:
        launcher.launch(0)
    assert is_shortage(caught.value)


def test_a_ray_node_that_has_lost_its_interpreter_is_not_short_of_anything(monkeypatch, tmp_path):
    agent = pytest.importorskip("relight.front.launch.ray.agent")
    order = {0: agent.Order(b"ticket", [], False)}
    monkeypatch.setattr(sys, "executable", str(tmp_path / "python"))
    [missing] = agent.Agent(has_gpu=False).sync(order).values()
    monkeypatch.setattr(agent, "Program", mock.Mock(side_effect=OSError(errno.EAGAIN, "no process is left")))
    [short] = agent.Agent(has_gpu=False).sync(order).values()
    assert ("No such file" in missing.launch_error, missing.shortage, short.shortage) == (True, False, True)
