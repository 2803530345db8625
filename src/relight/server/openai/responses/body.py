"""Declares the body of `POST /v1/responses`, and translates it into a `ChatRequest`."""

from typing import Any, ClassVar, Literal, Self

from pydantic import ModelWrapValidatorHandler, PrivateAttr, model_validator

from relight.core import checks
from relight.server.body import Format, Items, JsonObject, SamplingBody
from relight.server.chat_request import ChatRequest, given_variables, merged_variables
from relight.server.encoding import Json
from relight.server.field_rules import Noticed, Refused, agreed_value, harmless
from relight.server.openai.responses.items import ConfigurationUpdate, Item, Message
from relight.server.openai.responses.tool_choice import AllowedTools, ToolChoice
from relight.server.openai.responses.tools import Tool
from relight.server.openai.responses.transcript import Transcript
from relight.server.openai.token_logprobs import checked_top_logprobs
from relight.server.shared_rules import NO_COMPACTION, NO_HOSTED_TOOLS, OBFUSCATION, ONE_WAY_TO_REASON, OPENAI_RULES

SUMMARY = Noticed("the reasoning is returned in full, with no summary")
NO_HARMONY_MESSAGES = "conversations are taken and returned only as items"
LOGPROBS = "message.output_text.logprobs"
# All but the logprobs are fields of items that no reply of this server has.
Includable = Literal[
    "message.output_text.logprobs", "reasoning.encrypted_content", "file_search_call.results",
    "web_search_call.results", "web_search_call.action.sources", "message.input_image.image_url",
    "computer_call_output.output.image_url", "code_interpreter_call.outputs",
]  # fmt: skip


class Text(JsonObject):
    PREFIX: ClassVar = "text."

    format: Format | None = None
    verbosity: str | None = None


class Reasoning(JsonObject):
    PREFIX: ClassVar = "reasoning."
    RULES: ClassVar = {
        "summary": SUMMARY,
        "generate_summary": SUMMARY,
        "mode": Refused(ONE_WAY_TO_REASON, ("standard",)),
        "experimental": Refused(ONE_WAY_TO_REASON, ({},)),
    }

    effort: str | None = None
    context: Literal["auto", "current_turn", "all_turns"] = "auto"


class ResponsesBody(SamplingBody):
    RULES: ClassVar = {
        **SamplingBody.RULES,
        **OPENAI_RULES,
        **harmless("access_programs", "storage_routing", "image", "betas", "client_metadata"),
        **harmless("max_tool_calls"),  # It limits only the calls to hosted tools.
        "conversation": Refused("only previous_response_id continues a stored conversation"),
        "prompt": Refused("the server stores no prompt templates"),
        "background_options": Refused("a response starts as soon as it can", ({}, {"completion_window": "soonest"})),
        "truncation": Refused("only truncate_prompt_tokens shortens a prompt", ("disabled",)),
        "context_management": Refused(NO_COMPACTION, ([],)),
        "multi_agent": {"enabled": Refused(NO_HOSTED_TOOLS, (False,)), **harmless("max_concurrent_subagents")},
        "stream_options": {"include_obfuscation": OBFUSCATION},
        "include_reasoning": Refused("only chat can leave the reasoning out", (True,)),
        "request_id": Refused("the server chooses the id of a response"),
        "enable_response_messages": Refused(NO_HARMONY_MESSAGES, (False,)),
        "previous_input_messages": Refused(NO_HARMONY_MESSAGES, ([],)),
    }
    NAMES: ClassVar = {"messages": "input", "logprobs": "top_logprobs"}

    input: str | Items[Item]
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    background: bool = False
    max_output_tokens: int | None = None
    tools: Items[Tool] = []  # noqa: RUF012
    tool_choice: ToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: Text = Text()
    reasoning: Reasoning = Reasoning()
    include: Items[Includable] = []  # noqa: RUF012
    top_logprobs: int = 0
    metadata: Json = {}  # noqa: RUF012
    chat_template_kwargs: Json = {}  # noqa: RUF012
    _given_input: Any = PrivateAttr(None)

    @model_validator(mode="wrap")
    @classmethod
    def _keep_given_input(cls, data: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        body = validate(data)
        if isinstance(data, dict):
            body._given_input = data["input"]
        return body

    def items(self) -> list[Item]:
        return [Message(role="user", content=self.input)] if isinstance(self.input, str) else self.input

    def given_items(self) -> list[Json]:
        """Return the input items as the client sent them, which is how they are stored."""
        return [{"role": "user", "content": self.input}] if isinstance(self.input, str) else self._given_input

    def formats(self) -> dict[str, Format | None]:
        updated = (update.text.format for update in self._updates() if update.text.format)
        return {"text": next(updated, self.text.format)}

    def names(self) -> dict[str, str]:
        own = {"max_tokens": "max_output_tokens"} if self.max_tokens is None else {}
        return super().names() | own

    def output_limit(self) -> int | None:
        """Return the request's limit on output tokens, or None if it sets none."""
        return agreed_value({"max_output_tokens": self.max_output_tokens, "max_tokens": self.max_tokens})

    def num_top_logprobs(self, max_logprobs: int) -> int | None:
        """Return the number of top logprobs for each token, or None if the request wants no logprobs."""
        is_wanted = LOGPROBS in self.include or self.top_logprobs != 0
        return checked_top_logprobs(self.top_logprobs, max_logprobs) if is_wanted else None

    def transcript(self) -> Transcript:
        transcript = Transcript(self.tools)
        if self.instructions:
            transcript.add_message("system", checks.text("instructions", self.instructions))
        for item in self._shown_items():
            item.add_to(transcript)
        return transcript

    def chat_request(self, transcript: Transcript | None = None) -> ChatRequest:
        """Translate the request. A caller that has made its `transcript` already passes that."""
        transcript = transcript or self.transcript()
        named = allowed = None
        if isinstance(self.tool_choice, str):
            choice = self.tool_choice
        elif isinstance(self.tool_choice, AllowedTools):
            choice, allowed = self.tool_choice.mode, self.tool_choice.function_names(transcript.namespaces)
        else:
            choice, [named] = "required", self.tool_choice.function_names(transcript.namespaces)
        efforts = (update.reasoning.effort for update in self._updates() if update.reasoning.effort)
        variables = given_variables(
            reasoning_effort=next(efforts, self.reasoning.effort), verbosity=self.text.verbosity
        )
        return transcript.toolbox.chat_request(
            transcript.chat_messages(),
            choice=choice,
            named=named,
            allowed=allowed,
            parallel=self.parallel_tool_calls,
            variables=merged_variables(variables, self.chat_template_kwargs),
        )

    def _updates(self) -> list[ConfigurationUpdate]:
        """List the updates to the configuration, with the latest first."""
        return [item for item in reversed(self.items()) if isinstance(item, ConfigurationUpdate)]

    def _shown_items(self) -> list[Item]:
        """Return the input items, without the earlier reasoning that `reasoning.context` leaves out."""
        items = self.items()
        if self.reasoning.context != "current_turn":
            return items
        questions = (index for index, item in enumerate(items) if isinstance(item, Message) and item.role == "user")
        last_question = max(questions, default=0)
        return [item for item in items[:last_question] if item.type != "reasoning"] + items[last_question:]
