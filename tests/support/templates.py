"""Small chat templates of our own, one for each reply format, and the published ones if `RELIGHT_TEST_REAL` is set."""

import os
from pathlib import Path
from types import SimpleNamespace

from relight.front.inputs.tokenization import PromptTokenizer
from relight.server.chat_request import ChatRequest
from relight.server.options import ServerOptions

# ruff: noqa: RUF001 - the bars in DeepSeek's tokens are full-width

REAL = os.environ.get("RELIGHT_TEST_REAL")
THINK = "<think>{{ m.reasoning }}</think>"
BARE = "{{ value if value is string else value | tojson }}"
EACH_VALUE = "{% for key, value in f.arguments.items() %}"
GEMMA_VALUE = (
    "{% macro show(v) %}{% if v is string %}<|\"|>{{ v }}<|\"|>{% elif v is mapping %}{{ '{' }}"
    "{% for k in v %}{{ k }}:{{ show(v[k]) }}{{ ',' if not loop.last }}{% endfor %}{{ '}' }}"
    "{% elif v is sequence %}[{% for each in v %}{{ show(each) }}{{ ',' if not loop.last }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)


def template(call, thought="", start="", end="", checks=""):
    """Make a template from how it writes the call `f` and the reasoning of the message `m`. A `¶` is a newline."""
    source = (
        GEMMA_VALUE + "{% for tool in tools or () %}{{ tool | tojson }}{% endfor %}{% for m in messages %}" + checks
        + "<turn {{ m.role }}>{% if m.reasoning %}" + thought + "{% endif %}{{ m.content }}{% if m.tool_calls %}"
        + start + "{% for each in m.tool_calls %}{% set f = each.function %}" + call + "{% endfor %}" + end
        + "{% endif %}</s>{% endfor %}{% if add_generation_prompt %}<turn assistant>{% endif %}"
    )  # fmt: skip
    return source.replace("¶", "{{ '\\n' }}")


ONE_CALL = "{{ raise_exception('one call at a time') if m.tool_calls and m.tool_calls | length > 1 }}"
LISTED = "{{ f | tojson }}{{ ', ' if not loop.last }}"
HARMONY = (
    "{% for tool in tools or () %}{{ tool | tojson }}{% endfor %}Effort: {{ reasoning_effort }}{% for m in messages %}"
    "{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
    "{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}<|start|>assistant<|channel|>commentary "
    "to=functions.{{ f.name }} <|constrain|>json<|message|>{{ f.arguments | tojson }}<|call|>"
    "{% else %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant{% endif %}"
)
OWN = {
    "hermes": template("<tool_call>¶{{ f | tojson }}¶</tool_call>", THINK),
    "qwen xml": template(
        "<tool_call>¶<function={{ f.name }}>¶" + EACH_VALUE + "<parameter={{ key }}>¶" + BARE + "¶</parameter>¶"
        "{% endfor %}</function>¶</tool_call>",
        THINK,
    ),
    **{
        name: template(
            "<tool_call>{{ f.name }}" + gap + EACH_VALUE + "<arg_key>{{ key }}</arg_key>" + gap + "<arg_value>" + BARE
            + "</arg_value>" + gap + "{% endfor %}</tool_call>",
            THINK,
        )
        for name, gap in (("glm 4.5", "¶"), ("glm 4.7", ""))
    },
    "gemma 4": template(
        "<|tool_call>call:{{ f.name }}{{ show(f.arguments) }}<tool_call|>",
        "<|channel>thought¶{{ m.reasoning }}<channel|>",
    ),
    "harmony": HARMONY,
    "mistral": template(LISTED, start="[TOOL_CALLS][", end="]"),
    "newer mistral": template(
        "[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}", "[THINK]{{ m.reasoning }}[/THINK]"
    ),
    "llama": template("<|python_tag|>{{ {'name': f.name, 'parameters': f.arguments} | tojson }}", checks=ONE_CALL),
    "deepseek": template(
        "<｜tool▁call▁begin｜>function<｜tool▁sep｜>{{ f.name }}¶```json¶{{ '' + f.arguments }}¶```<｜tool▁call▁end｜>",
        THINK, "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>",
    ),
    "functools": template(LISTED, start="functools[", end="]"),
    "phi-4-mini": "{% for m in messages %}<turn {{ m.role }}>{{ m.content }}{{ m.tools }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<turn assistant>{% endif %}",
    "functionary": template("<function={{ f.name }}>{{ f.arguments | tojson }}</function>"),
}  # fmt: skip


def published():
    """Return the published templates by their names."""
    files = sorted(Path(REAL, "templates").glob("*.jinja")) if REAL else []
    return {file.stem: file.read_text() for file in files}


def conversation(tokenizer, source, messages, options=None, **request):
    """Make the conversation that a server with this template and these options would make of a chat request."""
    prompt_tokenizer = PromptTokenizer(tokenizer, source, 512, 4096)
    llm = SimpleNamespace(prompt_tokenizer=prompt_tokenizer, chat_template_for=lambda *_, **__: source)
    served = SimpleNamespace(llm=llm, options=ServerOptions(**options or {}), adapter_for=lambda model: None)
    return ChatRequest(messages, **request).conversation(served, "")
