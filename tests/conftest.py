import gc
import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when a kernel is defined

pytest.register_assert_rewrite("tests.support")

from relight import LLM  # noqa: E402
from tests.support import checkpoints, oracle, processes  # noqa: E402


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(scope="session", autouse=True)
def _state_outside_the_home_folder(tmp_path_factory):
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture
def _leave_the_card_empty():
    yield
    gc.collect()
    torch.cuda.empty_cache()


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a small random Llama, with a byte-level tokenizer and a chat template."""
    return checkpoints.save_llama(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def tiny_oracle(tiny):
    return oracle.Oracle(tiny)


@pytest.fixture(scope="session")
def llm(tiny):
    with LLM(tiny, device="cpu", kv_cache_tokens=4096) as shared:
        yield shared


@pytest.fixture(scope="session")
def smol_oracle():
    return oracle.Oracle(checkpoints.SMOL)


@pytest.fixture(scope="session")
def server(tiny):
    with processes.Server(tiny, "--served-model-name", "tiny", "alias", "--kv-cache-tokens=4K") as shared:
        yield shared
