"""Declares the messages of an Anthropic request, and translates them into chat messages."""

from collections.abc import Sequence
from typing import ClassVar, Literal, Self

from pydantic import Field, model_validator

from relight.server.anthropic.content import Block, HostedResult, Text, Thinking, ToolResult, ToolUse, Unshown
from relight.server.body import Items, JsonObject
from relight.server.encoding import Json
from relight.server.field_rules import Noticed, refuse_field
from relight.server.history import Content, joined
from relight.server.toolbox import Toolbox

BILLING_HEADER = "x-anthropic-billing-header"


def system_content(content: str | Sequence[Block], toolbox: Toolbox) -> Content:
    """Return the content of a system prompt or message, without Claude Code's billing header.

    That line is for Anthropic's accounts, and it differs between requests, so it would defeat the prefix cache.
    """
    pieces: list[Content] = [content] if isinstance(content, str) else _pieces(content, toolbox)
    return joined(filter(None, map(_without_billing_header, pieces)))


def _without_billing_header(piece: Content) -> Content:
    return piece.partition("\n")[2] if isinstance(piece, str) and piece.startswith(BILLING_HEADER) else piece


def _pieces(blocks: Sequence[Block], toolbox: Toolbox) -> list[Content]:
    unread = Thinking | ToolUse | ToolResult | HostedResult | Unshown
    pieces = [(block, block.as_content(toolbox)) for block in blocks if not isinstance(block, unread)]
    return [piece for block, piece in pieces if piece or isinstance(block, Text)]


class Message(JsonObject):
    PREFIX: ClassVar = "messages."
    RULES: ClassVar = {"output_config": {"effort": Noticed("the request's own output_config sets the effort")}}

    role: Literal["user", "assistant", "system"]
    content: str | Items[Block] = ""  # Only a system message may leave it out.
    clear_at: Literal["never", "next_user_message"] = "never"

    @model_validator(mode="after")
    def _check_content(self) -> Self:
        if self.role != "system" and "content" not in self.model_fields_set:
            refuse_field(("content",), "Field required")
        return self

    def in_chat_form(self, toolbox: Toolbox, *, with_thinking: bool) -> list[Json]:
        """Translate this message into chat messages, of which each tool result is one.

        A user's results come before the rest, since they must follow their calls. An assistant's, which are those of
        hosted tools, divide its message where they stand.
        """
        if self.role == "system":
            content = system_content(self.content, toolbox)
            return [{"role": "system", "content": content}] if content else []
        if isinstance(self.content, str):
            return [{"role": self.role, "content": self.content}]
        messages: list[Json] = []
        blocks: list[Block] = []
        for block in self.content:
            if isinstance(block, ToolResult | HostedResult):
                if self.role == "assistant":
                    messages += self._turn(blocks, toolbox)
                    blocks = []
                messages.append(block.as_tool_message(toolbox))
            elif with_thinking or not isinstance(block, Thinking):
                blocks.append(block)
        messages += self._turn(blocks, toolbox)
        return messages or [{"role": self.role, "content": ""}]

    def has_block(self, kind: str) -> bool:
        return not isinstance(self.content, str) and any(block.type == kind for block in self.content)

    def _turn(self, blocks: list[Block], toolbox: Toolbox) -> list[Json]:
        """Make one chat message of blocks that are no results, or none if they hold nothing."""
        fields = {
            "content": joined(_pieces(blocks, toolbox)),
            "reasoning": "\n".join(block.thinking for block in blocks if isinstance(block, Thinking)) or None,
            "tool_calls": [block.as_tool_call() for block in blocks if isinstance(block, ToolUse)],
        }
        return [{"role": self.role} | fields] if any(fields.values()) else []


class KeptTurns(JsonObject):
    PREFIX: ClassVar = "context_management.edits.keep."

    type: Literal["all", "thinking_turns"]
    value: int = Field(1, ge=1)


class ClearThinking(JsonObject):
    PREFIX: ClassVar = "context_management.edits."

    type: Literal["clear_thinking_20251015"]
    keep: Literal["all"] | KeptTurns = "all"


class ContextManagement(JsonObject):
    PREFIX: ClassVar = "context_management."

    edits: Items[ClearThinking] = []  # noqa: RUF012

    def max_thinking_turns(self) -> int | None:
        """Return how many of the assistant's last turns keep their thinking, or None if all of them do."""
        limits = [edit.keep for edit in self.edits if isinstance(edit.keep, KeptTurns)]
        return min((limit.value for limit in limits if limit.type == "thinking_turns"), default=None)


def chat_messages(messages: list[Message], toolbox: Toolbox, max_thinking_turns: int | None) -> list[Json]:
    """Translate the messages, without those that have been cleared and without the thinking of older turns."""
    last_question = max((index for index, message in enumerate(messages) if message.role == "user"), default=0)
    first_thought = 0 if max_thinking_turns is None else _start_of_kept_thinking(messages, max_thinking_turns)
    translated = []
    for index, message in enumerate(messages):
        is_cleared = message.role == "system" and message.clear_at == "next_user_message" and index < last_question
        if not is_cleared:
            translated += message.in_chat_form(toolbox, with_thinking=index >= first_thought)
    return translated


def _start_of_kept_thinking(messages: list[Message], max_turns: int) -> int:
    """Return the index at which the last `max_turns` turns with thinking begin. A tool result continues a turn."""
    starts, turn_start = set(), 0
    for index, message in enumerate(messages):
        if message.role == "user" and not message.has_block("tool_result"):
            turn_start = index
        elif message.has_block("thinking"):
            starts.add(turn_start)
    return min(sorted(starts)[-max_turns:], default=0)
