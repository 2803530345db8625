import functools
import json
import ssl

import pytest
import trustme

from relight import AsyncLLM
from relight.server.options import ServerOptions
from tests.support.agent_model import VOCAB, save_agent_model
from tests.support.checkpoints import ids
from tests.support.in_process import serving, serving_with
from tests.support.processes import Server, wait_until
from tests.support.scripted import save_scripted
from tests.support.streams import Streams

BODY = {"prompt": ids(8), "max_tokens": 40, "ignore_eos": True, "seed": 5, "logprobs": 0}


@functools.cache
def undisturbed(server):
    return Streams(server, [BODY]).outputs()


@pytest.fixture
def bystander(server):
    """A request that runs beside the test is unchanged, and afterwards no block is held and no engine was lost."""
    expected, beside = undisturbed(server), Streams(server, [BODY])
    yield
    assert beside.outputs() == expected
    wait_until(server.idle, 5)
    assert server.status()["restarts"] == 0


@pytest.fixture(scope="session")
def scripted(tmp_path_factory):
    """A server whose model recites `tests.support.scripted`, set up from a file, with TLS, keys and a prefix."""
    folder = save_scripted(tmp_path_factory.mktemp("scripted"))
    authority = trustme.CA()
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")
    settings = {"api-key": ["one", "two"], "ssl-certfile": str(folder / "server.pem"), "root-path": "/llm/"}
    settings |= {"allowed-origins": ["https://app.example"], "served-model-name": 'a "name"\\', "standby": False}
    settings |= {"trust-request-chat-template": True, "enable-tokenizer-info-endpoint": True}
    (folder / "config.yaml").write_text(json.dumps(settings))
    authority.configure_trust(trust := ssl.create_default_context())
    with Server(folder, "--config", folder / "config.yaml", trust=trust) as server:
        server.http.headers["authorization"] = "Bearer one"
        yield server


@pytest.fixture(scope="session")
def agent_server(tmp_path_factory):
    """A server whose model recites `tests.support.agent_model`. Each of its two keys may store 256 KiB."""
    folder = save_agent_model(tmp_path_factory.mktemp("agent"))
    options = ServerOptions(api_key=["one", "two"], response_store_bytes=2**19, max_body_bytes=2**20)
    with serving(folder, options, kv_cache_tokens=2**15, block_size=16, max_logprobs=VOCAB) as server:
        server.http.headers["authorization"] = "Bearer one"
        yield server


@pytest.fixture(scope="session")
def start(tiny):
    """Give a function that starts a server around one shared engine, with these options."""
    with AsyncLLM(tiny, device="cpu", kv_cache_tokens=8192, max_num_seqs=8, interactive=True) as llm:

        def start(state_dir=None, *, default_folder=None, seed=None, **options):
            options = ServerOptions(state_dir=state_dir and str(state_dir), **options)
            return serving_with(llm, options, default_folder=default_folder, seed=seed)

        start.llm = llm
        yield start
