"""The classes of the fields of Anthropic's Messages and its `count_tokens`."""

from tests.server.fields.classes import Harmless, Holds, Honoured, HonouredByRoute, Noticed, Refused, Shape, Tag
from tests.server.fields.shared import (
    EPHEMERAL,
    FLAT_FORMAT,
    FUNCTION,
    MODEL,
    OTHER_SCHEMA,
    SAMPLING,
    SCHEMA,
    TEMPLATE_KWARGS,
    THINKING_BUDGET,
)

QUESTION = {"role": "user", "content": "Hello"}
THOUGHT = {"type": "thinking", "thinking": "Hm."}
ANSWER = {"role": "assistant", "content": [THOUGHT, {"type": "text", "text": "Hi"}]}
HISTORY = {"messages": [QUESTION, ANSWER, QUESTION, ANSWER, QUESTION]}

BLOCK = {"type": Tag(), "cache_control": EPHEMERAL}
TEXT = Shape(
    {"type": "text", "text": "a"},
    BLOCK | {"text": Honoured("b"), "citations": Harmless([{"type": "char_location", "cited_text": "a"}])},
)
TOOL_USE = {
    "id": Honoured("2"),
    "name": Honoured("g"),
    "input": Honoured({"a": 1}),
    "caller": Harmless({"type": "direct"}),
    "toolset_name": Noticed("browser"),
}
TOOL_RESULT = {
    "tool_use_id": Honoured("2"),
    "content": Holds(TEXT, many=True, enumerated=True),
    "is_error": Honoured(True),
    "status": Honoured("failed"),
    "toolset_name": Noticed("browser"),
}
SOURCE = Shape(
    {"type": "text", "data": "a"}, {"type": Tag(), "data": Honoured("b"), "media_type": Harmless("text/plain")}
)
DOCUMENT = {
    "source": Holds(SOURCE, enumerated=True),
    "title": Honoured("Notes"),
    "context": Honoured("From the wiki."),
    "citations": Noticed({"enabled": True}, ({"enabled": False},)),
}
REFERENCE = Shape({"type": "tool_reference", "name": "f"}, {"type": Tag(), "name": Honoured("g")})
BLOCKS = Holds(
    TEXT,
    Shape({"type": "tool_use", "id": "1", "name": "f"}, BLOCK | TOOL_USE),
    Shape({"type": "tool_result", "tool_use_id": "1"}, BLOCK | TOOL_RESULT),
    Shape(THOUGHT, {"type": Tag(), "thinking": Honoured("No."), "signature": Harmless("AAAA")}),
    Shape({"type": "redacted_thinking"}, {"type": Tag(), "data": Harmless("AAAA")}),
    Shape({"type": "tool_reference", "tool_name": "f"}, BLOCK | {"tool_name": Honoured("g")}),
    Shape({"type": "document", "source": {"type": "text", "data": "a"}}, BLOCK | DOCUMENT),
    Shape({"type": "tool_removal", "tool": REFERENCE.sample}, BLOCK | {"tool": Holds(REFERENCE, enumerated=True)}),
    many=True,
    enumerated=True,
    vllm=["AnthropicContentBlock"],
)
MESSAGE = Shape(
    {"role": "assistant", "content": "a"},
    {
        "role": Tag(),
        "content": BLOCKS,
        "clear_at": Honoured("next_user_message", {"role": "system"}),
        "output_config": Holds(Shape({}, {"effort": Noticed("low")})),
    },
    also=("user", "system"),
)
TOOL = Shape(
    {"type": "custom", "name": "f", "input_schema": SCHEMA},
    {
        **FUNCTION,
        **BLOCK,
        "input_schema": Honoured(OTHER_SCHEMA),
        "input_examples": Honoured([{"a": "b"}]),
        "eager_input_streaming": Harmless(True),
        "defer_loading": Honoured(True),
        "allowed_callers": Refused(["code_execution_20260120"], (["direct"],)),
    },
)
TOOL_CHOICE = Shape(
    {"type": "tool", "name": "f"},
    {"type": Honoured("any"), "name": Honoured("g"), "disable_parallel_tool_use": Honoured(True)},
    also=("auto", "any", "none"),
)
THINKING = {
    "type": Honoured("disabled"),
    "display": Noticed("omitted", ("summarized",)),
    "block_binding": Harmless({"prefix_mismatch_behavior": "drop_block"}),
}
KEEP = Shape({"type": "thinking_turns", "value": 1}, {"type": Honoured("all"), "value": Honoured(2)}, also=("all",))
EDIT = Shape({"type": "clear_thinking_20251015"}, {"type": Tag(), "keep": Holds(KEEP)})


def thinking(budget):
    shape = Shape({"type": "enabled"}, THINKING | {"budget_tokens": budget}, ("adaptive", "disabled", "between_tools"))
    return Holds(shape, vllm=["AnthropicThinkingConfigEnabled", "AnthropicThinkingConfigAdaptive"])


def output_config(reply_format):
    fields = {"format": reply_format, "effort": Honoured("low"), "task_budget": Refused({"type": "tokens", "total": 9})}
    return Holds(Shape({}, fields), vllm=["AnthropicOutputConfig"])


PROMPT = {
    "model": MODEL,
    "messages": Holds(MESSAGE, many=True, then=[QUESTION], vllm=["AnthropicMessage"]),
    "system": Holds(TEXT, many=True),
    "tools": Holds(
        TOOL, many=True, then=[TOOL.sample | {"name": "ToolSearch"}], vllm=["AnthropicTool"], enumerated=True
    ),
    "tool_choice": Holds(TOOL_CHOICE, vllm=["AnthropicToolChoice"]),
    "context_management": Holds(Shape({}, {"edits": Holds(EDIT, many=True)})),
    "chat_template_kwargs": TEMPLATE_KWARGS,
    "cache_control": EPHEMERAL,
    "speed": Harmless("fast"),
    "billing_policy": Harmless({"type": "billing_policy", "bill_to": "self"}),
    "betas": Harmless(["a"]),
    "user_profile_id": Harmless("a"),
    "workspace_id": Harmless("a"),
    "mcp_servers": Noticed([{"type": "url", "name": "a", "url": "b"}], ([],)),
}
COUNT = Shape(
    HISTORY,
    {
        **PROMPT,
        "output_config": output_config(Harmless(FLAT_FORMAT.sample, declared=True)),
        "thinking": thinking(Harmless(1024, declared=True)),
        "output_format": Harmless(FLAT_FORMAT.sample),
        "compaction": Harmless({"type": "summarize"}),
        "resumption": Harmless({"type": "enabled"}),
    },
)
MESSAGES = Shape(
    HISTORY | {"max_tokens": 4, "temperature": 0},
    {
        **SAMPLING,
        **PROMPT,
        "output_config": output_config(Holds(FLAT_FORMAT, vllm=["AnthropicJsonOutputFormat"])),
        "thinking": thinking(THINKING_BUDGET),
        "output_format": Holds(FLAT_FORMAT),
        "stop_sequences": HonouredByRoute(["One"]),
        "metadata": Harmless({"user_id": "someone"}),
        "service_tier": Harmless("standard_only"),
        "inference_geo": Harmless("us"),
        "fallbacks": Harmless("default"),
        "fallback_credit_token": Harmless("a"),
        "diagnostics": Holds(Shape({}, {"previous_message_id": Noticed("msg_1")})),
        "container": Refused("container_1"),
        "compaction": Refused({"type": "summarize"}),
        "thread": Refused({"type": "continue", "previous_message_id": "msg_1"}),
        "resumption": Refused({"type": "enabled"}, ({"type": "disabled"},)),
        "server_timeout_minutes": Refused(15),
    },
)
