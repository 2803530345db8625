"""What the options of vLLM that Relight honours do, and how the others are answered."""

import argparse
import logging

import pytest
import torch

from relight import EngineArgs, FlexibleArgumentParser, StartupError
from relight.core.options import EngineOptions
from relight.dropin.log_level import apply_log_level
from relight.dropin.options import resolve
from relight.server.options import ServerOptions
from tests.dropin.commands import checked, parser
from tests.support.in_process import serving

LOOKUP = {"speculative_model": "ngram", "num_speculative_tokens": 3}
EAGER = {"enforce_eager": True}


@pytest.mark.parametrize(
    ("flags", "options"),
    [
        ("--speculative-config.method ngram --speculative_config.num_speculative_tokens=3", LOOKUP),
        ("""-sc.method=ngram_gpu -sc '{"num_speculative_tokens": 3}'""", LOOKUP),
        ("-sc.model small -sc.max_model_len 8K", {"speculative_model": "small", "speculative_max_model_len": 8192}),
        ("--hf-overrides.a.b 1.5 --hf-overrides.a.c=x=y", {"hf_overrides": {"a": {"b": 1.5, "c": "x=y"}}}),
        ("--hf-overrides.a+ x,y --hf-overrides.a+=z", {"hf_overrides": {"a": ["x", "y", "z"]}}),
        ("--hf-overrides.a -1 --rope-theta 5", {"hf_overrides": {"a": -1, "rope_theta": 5}}),
        ("--tokenizer=a.b --gpu-memory-utilization=.5", {"tokenizer": "a.b", "gpu_memory_utilization": 0.5}),
        ("-O0", EAGER),
        ("-O 0 --no-enforce-eager", EAGER),
        ("-cc.cudagraph_mode=NONE", EAGER),
        ("-O.cudagraph_mode 0", EAGER),
        ("--limit-mm-per-prompt.video.count 0 --allowed-local-media-path ''", {}),
        ("--limit-mm-per-prompt image=2,video=0", {"limit_mm_per_prompt": {"image": 2}}),
        ("--limit-mm-per-prompt.image.count 3", {"limit_mm_per_prompt": {"image": 3}}),
        ("--mm-processor-kwargs.max_pixels 1M", {"mm_processor_kwargs": {"max_pixels": 2**20}}),
        ("--disable-mm-preprocessor-cache", {"mm_processor_cache_gb": 0}),
        ("--mamba-ssm-cache-dtype float32 --mamba-cache-dtype auto --no-enable-sleep-mode --hf-token", {}),
        ("--quantization None --max-model-len=None --block-size None --revision '' -sc ''", {}),
        ("--kv-cache-dtype float16 --dtype half", {"dtype": "float16"}),
        ("--max-num-seqs 8 --max-num-active-seqs 4", {"max_num_seqs": 4}),
        ("--max-num-scheduled-tokens 8k --max-num-batched-tokens 2k", {"max_num_batched_tokens": 2000}),
        ("--performance-mode throughput", {"interactive": False}),
        ("-q fp8_per_channel", {"quantization": "fp8"}),
        ("-dp 2 -dpb ray", {"data_parallel_size": 2, "distributed_executor_backend": "ray"}),
        ("--logging-config.log_level warn", {"log_level": "WARNING"}),
    ],
)
def test_what_is_honoured(flags, options):
    found = checked(flags)
    assert (found.engine, found.notices) == (EngineOptions("m", **options), [])


@pytest.mark.parametrize(
    ("flags", "start"),
    [
        ("--enable-expert-parallel", "enable_expert_parallel has no effect and is safe to drop: every expert"),
        ("-O3", "optimization_level has no effect"),
        ("-O=3", "optimization_level has no effect"),
        ("-cc 3", "compilation_config.mode has no effect"),
        ("-cc.mode=3 -cc.custom_ops+ +a -O2", "optimization_level, compilation_config.mode and compilation_config.c"),
        ("--load-format mistral --config_format mistral", "load_format and config_format have no effect and are"),
        ("--mamba-ssm-cache-dtype float16", "mamba_ssm_cache_dtype has no effect"),
        ("--api-server-count 4", "api_server_count has no effect"),
    ],
)
def test_options_with_one_reason_share_one_notice(flags, start):
    engine, _, [notice] = checked(flags)
    assert (engine, notice[: len(start)]) == (EngineOptions("m"), start)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--limit-mm-per-prompt.image 0 --limit-mm-per-prompt.video 1", "prompt.video cannot be 1: video and audio"),
        ("--limit-mm-per-prompt.image -1", "limit_mm_per_prompt.image must be an integer from 0"),
        ("--limit-mm-per-prompt image", "limit_mm_per_prompt is not valid JSON"),
        ("--lora-target-modules q_proj", "lora_target_modules cannot be .*: an adapter is always applied whole"),
        ("--lora-modules a", "lora_modules must have NAME=PATH or .* got 'a'"),
        ("--lora-modules a=b a=c", "lora_modules has the name 'a' twice"),
        ("--lora-modules a=b --served-model-name a", "lora_modules has 'a', which is a name of the model"),
        ("--enable-lora --max-lora-rank 513", "max_lora_rank must be at most 512"),
        ("-q modelopt_mxfp8", "quantization cannot be 'modelopt_mxfp8': Relight has fp8, .* MXFP8"),
        ("--task reward", "task cannot be 'reward': the tasks are"),
        ("--ssl-cert-reqs 2", "client certificates are not checked"),
        ("--data-parallel-rank 0", "data_parallel_rank cannot be 0: .* --distributed-executor-backend ray"),
        ("--kv-cache-dtype bfloat16 --dtype half", "another way to say dtype 'bfloat16', but dtype is 'half'"),
        ("--structured-outputs-config.backnd auto", "structured_outputs_config has 'backnd', which nothing would use"),
        ("--reasoning-config.reasoning_parser qwen3 --reasoning-parser mistral", "another name for reasoning_parser"),
        ("--max-num-active-seqs 0", "max_num_active_seqs must be an integer from 1"),
        ("--log-level loud", "log_level must be one of DEBUG, "),
        ("--block-size 8", "block_size must be one of 16, "),
    ],
)
def test_a_refusal_says_what_is_missing(flags, message):
    with pytest.raises(StartupError, match=message):
        checked(flags)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-sc.method", "the key 'method' needs a value"),
        ("-sc.method --port 1", "the key 'method' needs a value"),
        ("-sc..a 1", "has an empty key"),
        ("--port.number 1", "--port: it is not a JSON object, so it has no key 'number'"),
        ("-cc.a=1 -cc.a.b=2", "its key 'a' is given both a value and keys"),
        ("-cc 3 -cc.a=1", "it must be a JSON object, got 3"),
        ("--no-such-config.a 1", "unrecognized arguments: --no-such-config.a 1"),
        ("--cpu-offload-gb much", "invalid float value: 'much'"),
    ],
)
def test_a_malformed_flag_is_named(flags, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        checked(flags)
    assert message in capsys.readouterr().err


def test_help_on_a_topic_shows_relights_own_flags(capsys):
    with pytest.raises(SystemExit, match="0"):
        checked("--help=all")
    shown = capsys.readouterr().out
    assert "--load-format {auto,safetensors,pt,dummy}" in shown
    assert "--moe-backend" not in shown


def test_other_commands_take_words_as_they_are():
    assert parser().parse_args(["chat", "-q", "None"]).quick == "None"
    assert parser().parse_args(["generate", "m", "--", "-sc.method"]).prompt == "-sc.method"


def test_a_config_file_takes_the_same_options(tmp_path):
    (file := tmp_path / "config.yaml").write_text(
        "speculative-config.method: ngram\n"
        "speculative_config.num_speculative_tokens: 3\n"
        "compilation-config:\n  cudagraph_mode: NONE\n"
        "limit-mm-per-prompt: {image: 0}\n"
        "structured-outputs-config: {reasoning_parser: qwen3}\n"
        "cudagraph-capture-sizes: [1, 2]\n"
        "enable-sleep-mode: false\n"
        "lora-modules: []\n"
        "hf-token: true\n"
        "return-tokens-as-token-ids: true\n"
    )
    engine, server, [notice] = checked(f"--config {file}")
    assert engine == EngineOptions("m", **LOOKUP, **EAGER, limit_mm_per_prompt={"image": 0}, lora_modules=[])
    assert (server.reasoning_parser, server.return_tokens_as_token_ids) == ("qwen3", True)
    assert notice.startswith("cudagraph_capture_sizes has no effect")
    file.write_text("port: 1\nport.number: 2")
    with pytest.raises(StartupError, match=r"line 2: .* has no key 'number'"):
        checked(f"--config {file}")


def test_the_values_that_only_a_keyword_can_have():
    given = {"dtype": torch.bfloat16, "hf_token": True, "enable_sleep_mode": False, "offload_params": None}
    assert resolve("m", given | {"optimization_level": 0}) == (EngineOptions("m", dtype="bfloat16", **EAGER), [])
    given = {"compilation_config": 3, "structured_outputs_config": {"reasoning_parser": "qwen3"}}
    assert [notice.split()[0] for notice in resolve("m", given).notices] == [
        "compilation_config.mode",
        "structured_outputs_config.reasoning_parser",
    ]
    assert (EngineArgs("m").enable_sleep_mode, EngineArgs("m").dtype) == (False, "auto")


def test_mistrals_format_needs_hugging_faces_files_beside_it(tmp_path):
    for name in "params.json", "consolidated.safetensors", "config.json":
        (tmp_path / name).touch()
    with pytest.raises(StartupError, match=r"Mistral's own format .* is not supported"):
        checked("--load-format mistral", tmp_path)
    (tmp_path / "model.safetensors").touch()
    assert checked("--load-format mistral", tmp_path).engine.load_format == "auto"


@pytest.mark.parametrize("kind", [argparse.ArgumentParser, FlexibleArgumentParser])
def test_a_script_keeps_its_own_flags(kind):
    script = kind()
    script.add_argument("-n", "--num_prompts", type=int)
    script.add_argument("--watermark", dest="mark")
    EngineArgs.add_cli_args(script)
    script.add_argument("-r", "--log-level", dest="verbosity")
    arguments = script.parse_args(["--model=m", "--num_prompts=2", "--watermark=a", "--log-level=loud", "-tp", "2"])
    assert (arguments.num_prompts, arguments.mark, arguments.verbosity) == (2, "a", "loud")
    assert vars(EngineArgs.from_cli_args(arguments)) == {"model": "m", "tensor_parallel_size": 2}


def test_a_flag_wins_over_a_variable(monkeypatch):
    monkeypatch.setenv("VLLM_LOGGING_LEVEL", "Debug")
    monkeypatch.setenv("VLLM_HTTP_MAX_REQUEST_BODY_SIZE", "1000")
    engine, server, notices = checked()
    assert (engine.log_level, server.max_body_bytes, notices) == ("DEBUG", 1000, [])
    engine, server, _ = checked("--log-level error --max-body-bytes 5")
    assert (engine.log_level, server.max_body_bytes) == ("ERROR", 5)
    monkeypatch.setenv("VLLM_HTTP_MAX_REQUEST_BODY_SIZE", "big")
    with pytest.raises(StartupError, match="VLLM_HTTP_MAX_REQUEST_BODY_SIZE must be an integer"):
        checked()


def test_variables_with_no_effect_are_named_once_and_their_values_never(monkeypatch):
    set_values = {"VLLM_ATTENTION_BACKEND": "FLASHINFER", "VLLM_USE_DEEP_GEMM": "0", "VLLM_MY_SECRET": "hunter2"}
    for name, value in (set_values | {"VLLM_USE_MODELSCOPE": "False", "VLLM_PLUGINS": ""}).items():
        monkeypatch.setenv(name, value)
    assert checked().notices == [
        "VLLM_ATTENTION_BACKEND and VLLM_USE_DEEP_GEMM have no effect and are safe to drop: "
        "Relight picks among its own kernels",
        "Relight does not read VLLM_MY_SECRET",
    ]


def test_a_variable_is_refused_only_where_it_would_matter(monkeypatch, tmp_path):
    monkeypatch.setenv("VLLM_USE_MODELSCOPE", "True")
    monkeypatch.setenv("VLLM_ENABLE_COHERE_API", "1")
    assert resolve(str(tmp_path), {}).notices == []
    with pytest.raises(StartupError, match="VLLM_USE_MODELSCOPE cannot be 'true': ModelScope is not supported"):
        resolve("a/b", {})
    with pytest.raises(StartupError, match="VLLM_ENABLE_COHERE_API cannot be '1'"):
        checked(model=tmp_path)


@pytest.mark.parametrize(
    ("flags", "variables", "expected"),
    [
        ("--logging-config.formatter json", {}, {"log_format": "json"}),
        ("--uvicorn-log-level warning", {}, {"disable_uvicorn_access_log": True}),
        ("--disable-uvicorn-access-log --enable-request-id-headers", {}, {"disable_uvicorn_access_log": True}),
        ("", {"VLLM_SERVER_DEV_MODE": "1"}, {"enable_reset_prefix_cache_endpoint": True}),
        ("", {"VLLM_SERVER_DEV_MODE": "0", "VLLM_HTTP_TIMEOUT_KEEP_ALIVE": "75"}, {"timeout_keep_alive": 75}),
        ("--timeout-keep-alive 9", {"VLLM_HTTP_TIMEOUT_KEEP_ALIVE": "75"}, {"timeout_keep_alive": 9}),
    ],
)
def test_vllms_settings_for_operating_a_server_are_honoured(monkeypatch, flags, variables, expected):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert checked(flags)[1:] == (ServerOptions(**expected), [])


def test_the_log_level_hides_lesser_lines(caplog):
    caplog.set_level(logging.DEBUG, "relight")  # It puts the level back afterwards.
    options = apply_log_level(EngineOptions("m", log_level="WARNING", disable_log_stats=False))
    logging.getLogger("relight.front").info("hidden")
    logging.getLogger("relight.front").warning("shown")
    assert (caplog.messages, options.disable_log_stats) == (["shown"], True)


@pytest.mark.slow
def test_the_server_writes_tokens_as_ids_unless_a_request_says_otherwise(tiny):
    with serving(tiny, checked("--return-tokens-as-token-ids").server) as server:

        def tokens(**fields):
            body = {"max_tokens": 3, "temperature": 0, "return_token_ids": True} | fields
            [text] = server.http.post("/v1/completions", json=body | {"prompt": "a", "logprobs": 0}).json()["choices"]
            body |= {"messages": [{"role": "user", "content": "a"}], "logprobs": True}
            [chat] = server.http.post("/v1/chat/completions", json=body).json()["choices"]
            written = text["logprobs"]["tokens"] + [entry["token"] for entry in chat["logprobs"]["content"]]
            return written, text["token_ids"] + chat["token_ids"]

        written, token_ids = tokens()
        assert written == [f"token_id:{token}" for token in token_ids]
        assert tokens(return_tokens_as_token_ids=None)[0] == written
        assert not any(token.startswith("token_id:") for token in tokens(return_tokens_as_token_ids=False)[0])
