"""The classes of the fields of completions, chat, Responses and the tokenizer's routes."""

from tests.server.fields.classes import Harmless, Holds, Honoured, HonouredByRoute, Noticed, Refused, Shape, Tag
from tests.server.fields.shared import (
    BREAKPOINT,
    EPHEMERAL,
    FLAT_FORMAT,
    FUNCTION,
    MEDIA,
    MODEL,
    NAMED_SCHEMA,
    OBFUSCATION,
    OTHER_SCHEMA,
    PLAIN_FORMAT,
    SAMPLING,
    SCHEMA,
    TEMPLATE_KWARGS,
)

SHORT = {"max_tokens": 4, "temperature": 0}
QUESTION = {"role": "user", "content": "Hello"}

STRUCTURE = Shape(
    {"begin": "<f>", "schema": SCHEMA, "end": "</f>"},
    {"begin": Honoured("<fg>"), "schema": Honoured(OTHER_SCHEMA), "end": Honoured("</g>")},
)
RESPONSE_FORMAT = Holds(
    PLAIN_FORMAT,
    Shape(
        {"type": "json_schema", "json_schema": {"schema": SCHEMA}},
        {
            "type": Tag(),
            "json_schema": Holds(Shape({"schema": SCHEMA}, NAMED_SCHEMA), vllm=["JsonSchemaResponseFormat"]),
        },
    ),
    Shape(
        {"type": "structural_tag", "structures": [STRUCTURE.sample], "triggers": ["<f"]},
        {
            "type": Tag(),
            "structures": Holds(STRUCTURE, many=True, vllm=["LegacyStructuralTag"]),
            "triggers": Honoured(["<"]),
            "format": Refused({"type": "any_text"}),
        },
    ),
    vllm=["ResponseFormat", "LegacyStructuralTagResponseFormat", "StructuralTagResponseFormat"],
)
STREAM_OPTIONS = {
    "include_usage": HonouredByRoute(True),
    "continuous_usage_stats": HonouredByRoute(True, {"include_usage": True}),
    "include_obfuscation": OBFUSCATION,
}
REPETITION = {"max_pattern_size": Refused(4, (0,)), "min_pattern_size": Harmless(1), "min_count": Harmless(3)}
BEAMS = {"use_beam_search": True, "n": 2}
CHOICES = SAMPLING | {
    "n": Honoured(2),
    "best_of": Honoured(2),
    "use_beam_search": Honoured(True),
    "length_penalty": Honoured(2, BEAMS),
    "early_stopping": Honoured(True, BEAMS),
    "prompt_logprobs": Honoured(1),
    "response_format": RESPONSE_FORMAT,
    # A stream of one token has the same chunks each time.
    "stream_options": Holds(
        Shape({}, STREAM_OPTIONS), beside={"stream": True, "max_tokens": 1}, vllm=["StreamOptions"]
    ),
    "request_id": HonouredByRoute("mine"),
    "return_token_ids": HonouredByRoute(True),
    "return_tokens_as_token_ids": HonouredByRoute(True, {"logprobs": 1}),
    "user": Harmless("someone"),
    "stream_interval": Harmless(4),
    "return_token_offsets": Harmless(True),
    "routed_experts_prompt_start": Harmless(2),
    "logprob_token_ids": Refused([5], ([],)),
    "return_weight_versions": Refused(True, (False,)),
    "repetition_detection": Holds(Shape({}, REPETITION), vllm=["RepetitionDetectionParams"]),
}

COMPLETION = Shape(
    {"prompt": "Hello"} | SHORT,
    CHOICES
    | {
        "prompt": Honoured([5]),
        "logprobs": Honoured(1),
        "echo": HonouredByRoute(True),
        "suffix": Refused("b", ("",)),
        "prompt_embeds": Refused("AAAA", ([],)),
    },
)

CACHE_OPTIONS = {
    "mode": Harmless("explicit"),
    "ttl": Harmless("30m"),
    "comparison_response_id": Noticed("resp_1"),
    "prewarm": Refused(True, (False,)),
}
PLATFORM = {
    "user": Harmless("someone"),
    "safety_identifier": Harmless("someone"),
    "service_tier": Harmless("flex"),
    "prompt_cache_key": Harmless("thread"),
    "prompt_cache_retention": Harmless("24h"),
    "prompt_cache_options": Holds(Shape({}, CACHE_OPTIONS)),
    "moderation": Refused({"model": "a"}),
}

CHAT_PART = Shape(
    {"type": "text", "text": "a"},
    {"type": Tag(), "text": Honoured("b"), "prompt_cache_breakpoint": BREAKPOINT, "cache_control": EPHEMERAL},
)
CALLED = Shape({"name": "f", "arguments": "{}"}, {"name": Honoured("g"), "arguments": Honoured('{"a": 1}')})
CHAT_CALL = Shape(
    {"type": "function", "id": "1", "function": CALLED.sample},
    {"type": Tag(), "id": Honoured("2"), "function": Holds(CALLED)},
)
CHAT_MESSAGE = Shape(
    {"role": "assistant", "content": "a"},
    {
        "role": Tag(),
        "content": Holds(CHAT_PART, many=True, enumerated=True),
        "name": Honoured("Ann"),
        "tool_calls": Holds(CHAT_CALL, many=True, enumerated=True),
        "tool_call_id": Honoured("1"),
        "reasoning": Honoured("Hm."),
        "reasoning_content": Honoured("Hm."),
        "tools": Honoured([{"type": "function", "function": {"name": "f"}}]),
        "task": Honoured("title"),
        "refusal": Honoured("No."),
        "audio": Refused({"id": "a"}),
        "function_call": Holds(CALLED),
    },
    also=("system", "developer", "user", "tool", "function"),
)
CHAT_FUNCTION = Shape({"name": "f"}, FUNCTION | {"parameters": Honoured(SCHEMA), "defer_loading": Honoured(True)})
CHAT_TOOL = Shape(
    {"type": "function", "function": CHAT_FUNCTION.sample},
    {
        "type": Tag(),
        "function": Holds(CHAT_FUNCTION, vllm=["FunctionDefinition"]),
        "defer_loading": Noticed(True, (False,)),
        "cache_control": EPHEMERAL,
    },
)
CHAT_CHOICE = Shape(
    {"type": "function", "function": {"name": "f"}},
    {
        "type": Tag(),
        "function": Holds(Shape({"name": "f"}, {"name": Honoured("g")}), vllm=["ChatCompletionNamedFunction"]),
    },
)
CONVERSATION = {
    "messages": Holds(CHAT_MESSAGE, many=True, vllm=["CustomChatCompletionMessageParam"]),
    "tools": Holds(CHAT_TOOL, many=True, vllm=["ChatCompletionToolsParam"], enumerated=True),
    "tool_choice": Holds(CHAT_CHOICE, vllm=["ChatCompletionNamedToolChoiceParam"], enumerated=True),
    "parallel_tool_calls": Honoured(False),
    "add_generation_prompt": Honoured(False),
    "continue_final_message": Honoured(True),
    "chat_template": Honoured("{{ messages }}"),
    "chat_template_kwargs": TEMPLATE_KWARGS,
    "reasoning_effort": Honoured("low"),
    "verbosity": Honoured("low"),
    "documents": Refused([{"title": "a", "text": "b"}], ([],)),
}
CHAT = Shape(
    {"messages": [QUESTION]} | SHORT,
    {
        **CHOICES,
        **CONVERSATION,
        **PLATFORM,
        "max_completion_tokens": Honoured(7),
        "logprobs": Honoured(True),
        "top_logprobs": Honoured(2, {"logprobs": True}),
        "include_reasoning": HonouredByRoute(False),
        "metadata": Harmless({"a": "b"}),
        "store": Harmless(True),
        "prediction": Harmless({"type": "content", "content": "a"}),
        "echo": Refused(True, (False,)),
        "functions": Refused([{"name": "f"}], ([],)),
        "function_call": Refused({"name": "f"}, ("none", "auto")),
        "modalities": Refused(["text", "audio"], (["text"],)),
        "audio": Refused({"format": "wav", "voice": "ash"}),
        "web_search_options": Refused({}),
        "return_prompt_text": Refused(True, (False,)),
    },
)

AS_TEXT = {"messages": None, "prompt": "Hello"}
TOKENIZE = Shape(
    {"messages": [QUESTION]},
    {
        **CONVERSATION,
        **MEDIA,
        "model": MODEL,
        "prompt": HonouredByRoute("Goodbye", AS_TEXT),
        "add_special_tokens": HonouredByRoute(False, AS_TEXT),
        "return_token_strs": HonouredByRoute(True),
        "response_format": Harmless({"type": "json_object"}),
    },
)
DETOKENIZE = Shape({"tokens": [50]}, {"model": MODEL, "tokens": HonouredByRoute([51])})

PART = Shape(
    {"type": "input_text", "text": "a"},
    {
        "type": Tag(),
        "text": Honoured("b"),
        "annotations": Harmless([{"type": "file_path", "file_id": "a", "index": 0}]),
        "logprobs": Harmless([{"token": "a", "bytes": [97], "logprob": -1, "top_logprobs": []}]),
        "prompt_cache_breakpoint": BREAKPOINT,
    },
    also=("output_text", "reasoning_text", "summary_text"),
)
PARTS = Holds(PART, many=True, enumerated=True)
ITEM = {
    "type": Tag(),
    "id": Harmless("item_1"),
    "status": Harmless("incomplete"),
    "agent": Harmless({"agent_name": "a"}),
}
CALL = ITEM | {
    "call_id": Honoured("2"),
    "name": Honoured("g"),
    "caller": Harmless({"type": "direct"}),
    "namespace": Honoured("files", {"name": "f"}),
}
INPUT = Holds(
    Shape(
        {"type": "message"} | QUESTION,
        ITEM | {"role": Tag(), "content": PARTS, "phase": Noticed("commentary")},
        also=("system", "developer", "assistant"),
    ),
    Shape(
        {"type": "function_call", "call_id": "1"} | CALLED.sample,
        CALL | {"arguments": Honoured('{"a": 1}'), "async": Harmless(True)},
    ),
    Shape({"type": "function_call_output", "call_id": "1", "output": "2"}, CALL | {"output": PARTS}),
    Shape(
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]},
        ITEM | {"content": PARTS, "summary": PARTS, "encrypted_content": Harmless("AAAA")},
    ),
    many=True,
    enumerated=True,
)
RESPONSES_TOOL = Shape(
    {"type": "function", "name": "f"},
    {
        **FUNCTION,
        "type": Tag(),
        "parameters": Honoured(SCHEMA),
        "output_schema": Honoured(SCHEMA),
        "defer_loading": Honoured(True),
        "allowed_callers": Refused(["programmatic"], (["direct"],)),
        "async": Refused(True, (False,)),
    },
)
REASONING = {
    "effort": Honoured("low"),
    "context": Honoured("current_turn"),
    "summary": Noticed("auto"),
    "generate_summary": Noticed("auto"),
    "mode": Refused("pro", ("standard",)),
    "experimental": Refused({"persistent": {"deadline": "24h"}}, ({},)),
}
MULTI_AGENT = {"enabled": Refused(True, (False,)), "max_concurrent_subagents": Harmless(2)}
THOUGHT = {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "Hm."}]}
RESPONSES = Shape(
    {"input": [QUESTION, THOUGHT, {"role": "assistant", "content": "Hi"}, QUESTION], "temperature": 0},
    {
        **SAMPLING,
        **PLATFORM,
        "input": INPUT,
        "instructions": Honoured("Be brief."),
        "max_output_tokens": HonouredByRoute(2),
        "tools": Holds(
            RESPONSES_TOOL, many=True, then=[{"type": "tool_search", "execution": "client"}], enumerated=True
        ),
        "tool_choice": Holds(
            Shape({"type": "function", "name": "f"}, {"type": Tag(), "name": Honoured("g")}), enumerated=True
        ),
        "parallel_tool_calls": Honoured(False),
        "text": Holds(Shape({}, {"format": Holds(PLAIN_FORMAT, FLAT_FORMAT), "verbosity": Honoured("low")})),
        "reasoning": Holds(Shape({}, REASONING)),
        "metadata": HonouredByRoute({"a": "b"}),
        "chat_template_kwargs": TEMPLATE_KWARGS,
        "access_programs": Harmless({"cyber": "standard"}),
        "storage_routing": Harmless({"routing_key": "a"}),
        "image": Harmless({"context_compression": "enabled"}),
        "betas": Harmless(["a"]),
        "client_metadata": Harmless({"session_id": "a"}),
        "store": HonouredByRoute(False),
        "include": Honoured(["message.output_text.logprobs"]),
        "previous_response_id": HonouredByRoute("resp_1", status=404),
        "conversation": Refused("conv_1"),
        "prompt": Refused({"id": "a"}),
        "background": HonouredByRoute(True),
        "background_options": Refused({"completion_window": "2h"}, ({}, {"completion_window": "soonest"})),
        "truncation": Refused("auto", ("disabled",)),
        "context_management": Refused([{"type": "compaction"}], ([],)),
        "top_logprobs": Honoured(2),
        "max_tool_calls": Harmless(2),
        "multi_agent": Holds(Shape({}, MULTI_AGENT)),
        "stream_options": Holds(Shape({}, {"include_obfuscation": OBFUSCATION})),
        "include_reasoning": Refused(False, (True,)),
        "request_id": Refused("resp_1"),
        "enable_response_messages": Refused(True, (False,)),
        "previous_input_messages": Refused([QUESTION], ([],)),
    },
)
