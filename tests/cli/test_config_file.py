import sys

import pytest

from relight import StartupError
from relight.cli import build_parser
from relight.cli.flags import given_model
from relight.cli.serve import with_config
from relight.core.flags import given_options
from relight.core.options import EngineOptions
from relight.dropin.flags import given_engine_options
from relight.dropin.options import resolve
from relight.server.options import ServerOptions
from tests.support.processes import run

CLEAN = """\
# für den Test
model: my/model

port: 8001
served-model-name: [1.10, b]
api_key: 0123
response-role: no
allowed-origins: '["a", "b"]'
max-model-len: 8K
gpu_memory_utilization: 0.8
enforce-eager: true
enable-prefix-caching: false
no-standby: yes
tokenizer:
hf-overrides: {rope_theta: 5.0}
override-generation-config: '{"top_k": 2}'
"""
SERVER = {"port": 8001, "served_model_name": ["1.10", "b"], "api_key": ["0123"]}
SERVER |= {"response_role": "no", "allowed_origins": ["a", "b"]}
ENGINE = {"max_model_len": 8192, "gpu_memory_utilization": 0.8, "enforce_eager": True, "standby": False}
ENGINE |= {
    "enable_prefix_caching": False,
    "hf_overrides": {"rope_theta": 5},
    "override_generation_config": {"top_k": 2},
}


def parse(tmp_path, content, *flags):
    (file := tmp_path / "config.yaml").write_bytes(content)
    arguments = with_config(build_parser().parse_args(["serve", *flags, "--config", str(file)]))
    return given_model(arguments), given_options(arguments, ServerOptions), given_engine_options(arguments)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "  \n\n"])
def test_a_file_loads_however_it_was_saved(tmp_path, encoding, newline):
    assert parse(tmp_path, CLEAN.replace("\n", newline).encode(encoding)) == ("my/model", SERVER, ENGINE)


@pytest.mark.parametrize("text", ["2025-31-01", "2025-01-31", "="])
def test_text_that_yaml_has_a_type_for_stays_text(tmp_path, text):
    found = parse(tmp_path, f"api-key: {text}\nhf-overrides:\n  note: {text}".encode(), "m")
    assert found == ("m", {"api_key": [text]}, {"hf_overrides": {"note": text}})


def test_the_command_line_wins(tmp_path):
    found = parse(tmp_path, CLEAN.encode(), "other", "--port=9", "--no-enforce-eager")
    assert found == ("other", SERVER | {"port": 9}, ENGINE | {"enforce_eager": False})
    assert parse(tmp_path, b"# nothing\n", "other") == ("other", {}, {})


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"port: 1\n\nprot: 2", "line 3: there is no option 'prot'"),
        (b"host: a\nport: eighty", "line 2: argument --port: 'eighty' is not a whole number"),
        (b"dtype: int4", "line 1: argument --dtype: invalid choice"),
        (b"enforce-eager: maybe", "line 1: enforce-eager must be true or false"),
        (b"hf-overrides: [1]", "line 1: argument --hf-overrides: it must be a JSON object"),
        (b"host: a\n\tport: 1", "line 2: found character"),
        (b"--port 8000", "line 1: each line must be `option: value`"),
        (b"config: other.yaml", "line 1: there is no option 'config'"),
        (b"help: true", "line 1: "),
        (b"api-key: {a: 1}", "line 1: api-key cannot be a mapping"),
        (b"host: [a]", "line 1: host cannot be a list"),
        (b"api-key: [a", "line 1: expected"),
        (b"host: caf\xe9 x", "byte 9: .* save it as UTF-8"),
        (b"#" * 2**21, "over the limit"),
    ],
    ids=lambda value: ascii(value)[:24],
)
def test_a_mistake_is_named_with_its_place(tmp_path, content, words):
    with pytest.raises(StartupError, match=f"config.yaml.* {words}"):
        parse(tmp_path, content, "m")


def test_the_flags_of_the_crash_reports_and_of_distserve_are_answered():
    words = (
        "serve --model=m/ --swap-space=64 --engine-use-ray --worker-use-ray --max-num-batched-tokens=60000 -tp 1 "
        "--disable-log-requests --kv-cache-dtype auto --use-v2-block-manager --context-sched-policy fcfs "
        "--decoding-pipeline-parallel-size 1 --use-dummy-weights --enable-chunked-prefill"
    )
    options, notices = resolve("m", given_engine_options(build_parser().parse_args(words.split())))
    own = {"swap_space": 64, "max_num_batched_tokens": 60000, "kv_cache_dtype": "auto", "tensor_parallel_size": 1}
    respelled = {"load_format": "dummy", "distributed_executor_backend": "ray", "decode_pipeline_parallel_size": 1}
    assert options == EngineOptions("m", **own, **respelled)
    assert len(notices) == 5


@pytest.mark.parametrize("module", ["entrypoints.api_server", "entrypoints.openai.api_server"])
def test_vllms_modules_start_the_server(module):
    status, _, log = run([sys.executable, "-m", f"relight.{module}", "--model", "m", "--ssl-keyfile", "key"])
    assert (status, log) == (1, "relight: error: ssl_keyfile needs ssl_certfile\n")
