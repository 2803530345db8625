"""The classes of the fields that several routes have."""

from tests.server.fields.classes import Harmless, Holds, Honoured, HonouredByRoute, Noticed, Refused, Shape, Tag

SCHEMA = {"type": "object"}
OTHER_SCHEMA = {"type": "object", "properties": {"a": {"type": "string"}}}
EPHEMERAL = Harmless({"type": "ephemeral"})
BREAKPOINT = Harmless({"mode": "explicit"})
MODEL = HonouredByRoute("another", status=404)
THINKING_BUDGET = Honoured(1024)
OBFUSCATION = Refused(True, (False,))
TEMPLATE_KWARGS = Honoured({"enable_thinking": False})
FUNCTION = {"name": Honoured("other"), "description": Honoured("Adds."), "strict": Honoured(True)}

MEDIA = {
    "media_io_kwargs": Noticed({"video": {"num_frames": 4}}, ({},)),
    "mm_processor_kwargs": Noticed({"max_pixels": 64}, ({},)),
    "mm_payload": Harmless("none"),
    "return_mm_kwargs": Harmless(False),
}

STRUCTURED_OUTPUTS = Shape(
    {"json": SCHEMA},
    {
        "json": Honoured(OTHER_SCHEMA),
        "regex": Honoured("a+", replaces="json"),
        "choice": Honoured(["a"], replaces="json"),
        "grammar": Honoured('start: "a"', replaces="json"),
        "structural_tag": Honoured('{"triggers": ["a"]}', replaces="json"),
        "json_object": Honoured(True, replaces="json"),
        "disable_any_whitespace": Honoured(True),
        "whitespace_pattern": Honoured(" ?"),
        "disable_additional_properties": Refused(True, (False,)),
    },
)

SAMPLING = MEDIA | {
    "model": MODEL,
    "stream": Honoured(True),
    "max_tokens": Honoured(7),
    "min_tokens": Honoured(2),
    "temperature": Honoured(0.5),
    "top_p": Honoured(0.5),
    "top_k": Honoured(5),
    "min_p": Honoured(0.5),
    "presence_penalty": Honoured(0.5),
    "frequency_penalty": Honoured(0.5),
    "repetition_penalty": Honoured(1.5),
    "seed": Honoured(5),
    "stop": Honoured(["a"]),
    "stop_token_ids": Honoured([5]),
    "ignore_eos": Honoured(True),
    "include_stop_str_in_output": Honoured(True),
    "skip_special_tokens": Honoured(False),
    "spaces_between_special_tokens": Honoured(False),
    "logit_bias": Honoured({"5": 1}),
    "allowed_token_ids": Honoured([5]),
    "bad_words": Honoured(["a"]),
    "truncate_prompt_tokens": Honoured(4),
    "truncation_side": Honoured("right", {"truncate_prompt_tokens": 4}),
    "structured_outputs": Holds(STRUCTURED_OUTPUTS, vllm=["StructuredOutputsParams"]),
    "guided_json": Honoured(SCHEMA),
    "guided_regex": Honoured("a+"),
    "guided_choice": Honoured(["a"]),
    "guided_grammar": Honoured('start: "a"'),
    "guided_whitespace_pattern": Honoured(" ?", {"guided_json": SCHEMA}),
    "add_special_tokens": Honoured(True),
    "cache_salt": Honoured("salt"),
    "priority": HonouredByRoute(2**63, status=400),  # Only the input processor knows its range.
    "n": Refused(2, (1,)),
    "best_of": Refused(2, (1,)),
    "use_beam_search": Refused(True, (False,)),
    "lora_request": Refused({"lora_name": "a"}),
    "logits_processors": Refused(["a.b"], ([],)),
    "guided_decoding_backend": Harmless("outlines"),
    "session_id": Harmless("a"),
    "vllm_xargs": Refused({"a": 1}, ({},)),
    "kv_transfer_params": Refused({"do_remote_decode": True}, ({},)),
    "ec_transfer_params": Refused({"a": 1}, ({},)),
    "watermarking": Refused(True, (False,)),
    "thinking_token_budget": THINKING_BUDGET,
}

NAMED_SCHEMA = {
    "schema": Honoured(OTHER_SCHEMA),
    "name": Harmless("answer"),
    "strict": Harmless(False),
    "description": Noticed("A city.", ("",)),
}
FLAT_FORMAT = Shape({"type": "json_schema", "schema": SCHEMA}, {"type": Tag(), **NAMED_SCHEMA})
PLAIN_FORMAT = Shape({"type": "text"}, {"type": Honoured("json_object")}, also=("json_object",))
