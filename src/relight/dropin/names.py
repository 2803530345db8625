"""vLLM's other names for Relight's classes, modules, metrics and environment variables.

`import relight` reads this module, so it imports nothing.
"""

CLASS_ALIASES = {
    "AsyncEngineArgs": "EngineArgs",
    "AsyncLLMEngine": "AsyncLLM",
    "GuidedDecodingParams": "StructuredOutputsParams",
}

# Scripts written for vLLM import the public names from these submodules. `dropin/modules.py` makes them.
MODULE_ALIASES = (
    "sampling_params",
    "pooling_params",
    "outputs",
    "logprobs",
    "inputs",
    "lora",
    "lora.request",
    "utils",
    "utils.argparse_utils",
    "engine.arg_utils",
    "engine.async_llm_engine",
    "engine.llm_engine",
    "entrypoints.llm",
    "v1",
    "v1.engine",
    "v1.engine.async_llm",
    "v1.engine.llm_engine",
)

# Dashboards made for earlier releases of vLLM read these metrics under the second name, so `/metrics` has both.
METRIC_ALIASES = {
    "vllm:kv_cache_usage_perc": "vllm:gpu_cache_usage_perc",
    "vllm:inter_token_latency_seconds": "vllm:time_per_output_token_seconds",
    "vllm:prefix_cache_queries": "vllm:gpu_prefix_cache_queries",
    "vllm:prefix_cache_hits": "vllm:gpu_prefix_cache_hits",
}

# Those dashboards also read these gauges, which have no counterpart here. Each is always 0, and this is its help text.
ZERO_GAUGES = {"vllm:num_requests_swapped": "Always 0: a preempted sequence counts as waiting."}
# Routers read these values of `vllm:engine_sleep_state` to find the engines that are awake.
SLEEP_STATES = {"awake": 1, "weights_offloaded": 0, "discard_all": 0}

# The server reads its API key from this variable if `RELIGHT_API_KEY` has none.
API_KEY_ALIAS = "VLLM_API_KEY"
