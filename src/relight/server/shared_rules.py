"""Holds the rules for unread request fields that several bodies share."""

from relight.server.field_rules import Noticed, Refused, Rules, harmless

NO_AUDIO, NO_VIDEO = "the server neither takes nor returns audio", "the server takes no video"
NO_SCREEN_TOOLS = "the server has no definition of that tool for the model; declare it as a function"
ENCRYPTED = "only the provider that encrypted it can read it; send the history that it stands for"
NO_COMPACTION = "the server does not compact conversations"
ONE_WAY_TO_REASON = "the model has one way to reason"
NO_HOSTED_TOOLS = "the server runs no tools itself"

ALLOWED_CALLERS = Refused("only the model itself calls tools", (["direct"],))
OBFUSCATION = Refused("chunks are not padded", (False,))

IMAGE_DETAIL = Noticed("--mm-processor-kwargs sets the size of every image", ("auto",))
MEDIA_RULES: Rules = {
    **harmless("mm_payload", "return_mm_kwargs"),
    "media_io_kwargs": Noticed("an image has one way to be read", ({},)),
    "mm_processor_kwargs": Noticed("--mm-processor-kwargs holds for every request", ({},)),
}

# vLLM has these on the routes that generate. The first three are from its older releases.
VLLM_RULES: Rules = {
    "lora_request": Refused("an adapter is asked for by its name, as the model"),
    "logits_processors": Refused("the server loads no custom code", ([],)),
    **harmless("guided_decoding_backend", "session_id"),
    **MEDIA_RULES,
    "vllm_xargs": Refused("the server loads no custom code", ({},)),
    "kv_transfer_params": Refused("the server has no KV connectors; --prefill-instances splits serving", ({},)),
    "ec_transfer_params": Refused("each engine encodes its own images", ({},)),
    "watermarking": Refused("the server adds no watermark", (False,)),
}

# Chat and Responses have these, for OpenAI's accounting, moderation and prompt cache.
OPENAI_RULES: Rules = {
    **harmless("user", "safety_identifier", "service_tier", "prompt_cache_key", "prompt_cache_retention"),
    "moderation": Refused("the server has no moderation model"),
    "prompt_cache_options": {
        **harmless("mode", "ttl"),
        "comparison_response_id": Noticed("replies have no cache diagnostics"),
        "prewarm": Refused("every request generates; a limit of one output token fills the cache", (False,)),
    },
}
