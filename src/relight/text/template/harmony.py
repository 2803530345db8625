"""Writes a conversation for gpt-oss as `openai-harmony` does, which defines the format.

The published chat template only approximates it: it quotes the results of tools, loses nested schemas and fails on some
valid ones. So that template writes just the system message, which has the model's identity, the date and the effort.
"""

import json
from typing import Any

from relight.text.formats.harmony import CALL, COMMENTARY, END, FINAL, HARMONY, MESSAGE, START
from relight.text.formats.reasoning import HARMONY_ANALYSIS
from relight.text.formats.tool import Call
from relight.text.template.traits import QUESTION, TOOLS, Message, Render, TemplateTraits
from relight.text.template.typescript import declare_functions

# A template that begins with this comment is rendered by `write_prompt`.
SYSTEM_MESSAGE_ONLY = "{#- Harmony: this writes the system message alone. -#}"
ASSISTANT = f"{START}assistant"


def is_plain_harmony(traits: TemplateTraits) -> bool:
    """Say whether a template writes Harmony, and adds nothing to a conversation but a system message."""
    system, _, rest = traits.sample_prompt.partition(END)
    is_plain = system.startswith(f"{START}system{MESSAGE}") and rest == _user(QUESTION) + ASSISTANT
    return is_plain and traits.form is HARMONY


def write_prompt(
    render: Render,
    messages: list[Message],
    /,
    tools: list[Any] | None = None,
    add_generation_prompt: bool = False,
    continue_final_message: bool = False,
    **variables: Any,
) -> str:
    """Write the prompt, with `render` as the template. Like a template, it raises for what it cannot show."""
    system, _, _ = render([QUESTION], tools=TOOLS if tools else None, **variables).partition(END)
    has_instructions = messages[0]["role"] in ("system", "developer")
    parts = [system + END, _developer(messages[0]["content"] if has_instructions else "", tools)]
    history = messages[has_instructions:]
    # Once the model has answered, the reasoning that led there is dropped.
    finished = history[:-1] if continue_final_message else history
    answers = [index for index, each in enumerate(finished) if each["role"] == "assistant" and "tool_calls" not in each]
    last_answer, called = max(answers, default=-1), None
    for index, message in enumerate(history):
        match message["role"]:
            case "user":
                parts.append(_user(message))
            case "system" | "developer":
                parts.append(_developer(message["content"], None))
            case "assistant":
                called = _call(message)
                parts.append(_assistant(message, called, shows_reasoning=index > last_answer))
            case "tool" if called:
                parts.append(f"{START}functions.{called.name} to=assistant{COMMENTARY}{message['content']}{END}")
            case role:
                raise ValueError(f"Harmony has no place here for a message with the role {role!r}")
    prompt = "".join(parts)
    if continue_final_message:
        return prompt.removesuffix(END).removesuffix(CALL)
    return prompt + ASSISTANT * add_generation_prompt


def _user(message: Message) -> str:
    return f"{START}user{MESSAGE}{message['content']}{END}"


def _developer(instructions: str, tools: list[Any] | None) -> str:
    sections = ["# Instructions", instructions] if instructions else []
    if tools:
        sections += "# Tools", "## functions", declare_functions([tool.get("function", tool) for tool in tools])
    text = "\n\n".join(sections)
    return text and f"{START}developer{MESSAGE}{text}{END}"


def _call(message: Message) -> Call | None:
    if "tool_calls" not in message:
        return None
    if len(message["tool_calls"]) > 1:
        raise ValueError("in Harmony, each call is followed by its result")
    function = message["tool_calls"][0]["function"]
    return Call(function["name"], json.dumps(function["arguments"], ensure_ascii=False))


def _assistant(message: Message, call: Call | None, *, shows_reasoning: bool) -> str:
    reasoning, text = message.get("thinking"), message["content"]
    thought = f"{ASSISTANT}{HARMONY_ANALYSIS.opener}{reasoning}{END}" if reasoning and shows_reasoning else ""
    if call is None:
        return f"{thought}{ASSISTANT}{FINAL}{text}{END}"
    preamble = text and f"{ASSISTANT}{COMMENTARY}{text}{END}"
    return f"{thought}{preamble}{ASSISTANT}{HARMONY.write([call])}{CALL}"
