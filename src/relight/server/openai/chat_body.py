"""Declares the body of `POST /v1/chat/completions`, and translates it into a `ChatRequest`."""

from typing import Any, ClassVar

from pydantic import field_validator

from relight.core import checks
from relight.core.errors import InvalidRequestError
from relight.server.body import Items, JsonObject
from relight.server.chat_request import ChatRequest, given_variables, merged_variables
from relight.server.encoding import Json
from relight.server.field_rules import Refused, harmless
from relight.server.openai.chat_messages import check_message_fields, plain_messages
from relight.server.openai.chat_tools import AllowedChoice, Tool, ToolChoice
from relight.server.openai.choices_body import ChoicesBody
from relight.server.openai.token_logprobs import checked_top_logprobs
from relight.server.shared_rules import MEDIA_RULES, NO_AUDIO, NO_HOSTED_TOOLS, OPENAI_RULES


class ConversationBody(JsonObject):
    """The fields that make up a chat prompt, which `/tokenize` takes too."""

    RULES: ClassVar = MEDIA_RULES | {
        **harmless("response_format"),  # It is no part of the prompt. `ChatBody` declares and honours it.
        "documents": Refused("templates get them through chat_template_kwargs", ([],)),
    }

    messages: list[Any]
    tools: Items[Tool] = []  # noqa: RUF012
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template: str | None = None
    chat_template_kwargs: Json = {}  # noqa: RUF012
    reasoning_effort: str | None = None
    verbosity: str | None = None

    @field_validator("messages")
    @classmethod
    def _check_messages(cls, messages: list[Any]) -> list[Any]:
        check_message_fields(messages)
        return messages

    def chat_request(self) -> ChatRequest:
        named = allowed = None
        if isinstance(self.tool_choice, str):
            choice = self.tool_choice
        elif isinstance(self.tool_choice, AllowedChoice):
            choice = self.tool_choice.allowed_tools.mode
            allowed = [tool.name for tool in self.tool_choice.allowed_tools.tools]
        else:
            choice, named = "required", self.tool_choice.name
        variables = given_variables(reasoning_effort=self.reasoning_effort, verbosity=self.verbosity)
        return ChatRequest(
            plain_messages(self.messages),
            [tool.as_function() for tool in self.tools],
            choice=choice,
            named=named,
            allowed=allowed,
            parallel=self.parallel_tool_calls,
            add_generation_prompt=self.add_generation_prompt,
            continue_final_message=self.continue_final_message,
            variables=merged_variables(variables, self.chat_template_kwargs),
            template=self.chat_template,
        )


class ChatBody(ConversationBody, ChoicesBody):
    RULES: ClassVar = {
        **ConversationBody.RULES,
        **ChoicesBody.RULES,
        **OPENAI_RULES,
        **harmless("metadata", "store", "prediction"),
        "echo": Refused("a chat reply holds only the new text", (False,)),
        "functions": Refused("tools has replaced it", ([],)),
        "function_call": Refused("tool_choice has replaced it", ("none", "auto")),
        "modalities": Refused("the server returns only text", (["text"],)),
        "audio": Refused(NO_AUDIO),
        "web_search_options": Refused(NO_HOSTED_TOOLS),
        "return_prompt_text": Refused("the prompt is returned only as ids, by return_token_ids", (False,)),
    }
    NAMES: ClassVar = {"logprobs": "top_logprobs"}

    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    include_reasoning: bool = True

    def output_limit(self) -> int | None:
        """Return the request's limit on output tokens, or None if it sets none."""
        for name in "max_completion_tokens", "max_tokens":
            if (limit := getattr(self, name)) is not None:
                return checks.integer(name, limit, 1)
        return None

    def num_top_logprobs(self, max_logprobs: int) -> int | None:
        """Return the number of top logprobs for each token, or None if the request wants no logprobs."""
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        return checked_top_logprobs(self.top_logprobs, max_logprobs) if self.logprobs else None
