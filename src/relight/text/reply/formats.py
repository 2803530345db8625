"""How each family of models writes its reasoning and its tool calls."""

import re
from dataclasses import dataclass

THINK, END_THINK = "<think>", "</think>"
CALL_ID, ARGS = "[CALL_ID]", "[ARGS]"


@dataclass(frozen=True)
class CallFormat:
    """A reply's calls are `opener lead CALL (between CALL)* tail`, and a call is a JSON object with a name."""

    opener: str
    lead: tuple[str, ...] = ()
    between: tuple[str, ...] = ()  # empty where a reply has at most one
    tail: tuple[str, ...] = ()
    closer: str = ""
    arguments_key: str = "arguments"
    bare: bool = False  # at the start of a reply, the opener may be left out
    name_first: bool = False  # a call is `NAME [ARGS] ARGUMENTS` instead


HERMES = CallFormat(
    "<tool_call>",
    lead=("\n",),
    between=("\n", "</tool_call>", "\n", "<tool_call>", "\n"),
    tail=("\n", "</tool_call>"),
    closer="</tool_call>",
)
LLAMA3 = CallFormat("<|python_tag|>", arguments_key="parameters", bare=True)
MISTRAL = CallFormat("[TOOL_CALLS]", lead=(" ", "["), between=(", ",), tail=("]",))
NEWER_MISTRAL = CallFormat("[TOOL_CALLS]", between=("[TOOL_CALLS]",), name_first=True)


def shows_tools(template: str) -> bool:
    return bool(re.search(r"\btools\b", template))


def pick_format(template: str, parser: str | None = None) -> CallFormat | None:
    """The format that `parser` names, or else the one that the template teaches; None if that is an unknown one."""
    if parser is None:
        if not shows_tools(template):  # then the prompt is given Hermes's instructions
            return HERMES
        signs = {"mistral": MISTRAL.opener, "hermes": HERMES.opener, "llama3_json": '"parameters": '}
        parser = next((name for name, sign in signs.items() if sign in template), None)
        if "<function=" in template or "<arg_key>" in template:  # Hermes's tags, around XML
            return None
    mistral = NEWER_MISTRAL if ARGS in template else MISTRAL
    return {"hermes": HERMES, "llama3_json": LLAMA3, "mistral": mistral, None: None}[parser]
