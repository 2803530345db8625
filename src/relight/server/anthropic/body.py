"""Declares the bodies of `POST /v1/messages` and its `count_tokens`, and translates them into a `ChatRequest`."""

from typing import Any, ClassVar, Literal

from pydantic import StrictInt

from relight.core import checks
from relight.core.errors import InvalidRequestError
from relight.core.params import SamplingParams
from relight.server.anthropic.content import Text
from relight.server.anthropic.history import ContextManagement, Message, chat_messages, system_content
from relight.server.anthropic.tools import HostedTool, Tool
from relight.server.body import Format, Items, JsonObject, SamplingBody
from relight.server.chat_request import ChatRequest, given_variables, merged_variables
from relight.server.encoding import Json
from relight.server.field_rules import Noticed, Refused, agreed_value, harmless
from relight.server.once_log import quoted
from relight.server.shared_rules import NO_COMPACTION, NO_HOSTED_TOOLS
from relight.server.toolbox import Toolbox

CHOICES = {"auto": "auto", "none": "none", "any": "required", "tool": "required"}  # in OpenAI's terms
NO_STATE = "the server stores no messages, so each request brings its whole history"


class ToolChoice(JsonObject):
    PREFIX: ClassVar = "tool_choice."

    type: Literal["auto", "any", "tool", "none"]
    name: str = ""
    disable_parallel_tool_use: bool = False


class Thinking(JsonObject):
    PREFIX: ClassVar = "thinking."
    RULES: ClassVar = {
        **harmless("block_binding"),  # Thinking blocks have no signature, so none can fail a check.
        "display": Noticed("thinking is returned in full, so that the client can send it back", ("summarized",)),
    }

    type: Literal["enabled", "adaptive", "disabled", "between_tools"]  # As in vLLM, the last means no thinking.
    budget_tokens: StrictInt | None = None


class OutputConfig(JsonObject):
    PREFIX: ClassVar = "output_config."
    RULES: ClassVar = {"task_budget": Refused("the model is not told of a budget")}

    format: Format | None = None
    effort: str | None = None


class CountBody(JsonObject):
    """The fields that make up the prompt, which are all that `count_tokens` takes."""

    RULES: ClassVar = {
        **harmless("cache_control", "speed", "billing_policy", "betas", "user_profile_id", "workspace_id"),
        **harmless("output_format", "compaction", "resumption"),  # They change a reply, but not a count.
        "mcp_servers": Noticed(f"{NO_HOSTED_TOOLS}, so the model is not shown theirs", ([],)),
    }

    model: str = ""
    messages: Items[Message]
    system: str | Items[Text] = ""
    tools: Items[Tool] = []  # noqa: RUF012
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    context_management: ContextManagement = ContextManagement()
    chat_template_kwargs: Json = {}  # noqa: RUF012

    def chat_request(self) -> ChatRequest:
        if not self.messages:
            checks.refuse("messages", "a list with at least one message", [])
        toolbox = Toolbox([declared for tool in self.tools for declared in tool.declared()])
        system = checks.text("system", system_content(self.system, toolbox))
        messages = [{"role": "system", "content": system}] if system else []
        messages += chat_messages(self.messages, toolbox, self.context_management.max_thinking_turns())
        thinks = self.thinking.type in ("enabled", "adaptive") if self.thinking else None
        variables = given_variables(enable_thinking=thinks, reasoning_effort=self.output_config.effort)
        choice, prefilled = self.tool_choice, bool(messages) and messages[-1]["role"] == "assistant"
        hosted_names = [tool.name for tool in self.tools if isinstance(tool, HostedTool)]
        if choice.type == "tool" and choice.name in hosted_names:
            message = f"tool_choice names the hosted tool {quoted(choice.name)}, and {NO_HOSTED_TOOLS}"
            raise InvalidRequestError(message, "tool_choice")
        return toolbox.chat_request(
            messages,
            choice=CHOICES[choice.type],
            named=choice.name if choice.type == "tool" else None,
            parallel=not choice.disable_parallel_tool_use,
            add_generation_prompt=not prefilled,
            continue_final_message=prefilled,
            variables=merged_variables(variables, self.chat_template_kwargs),
        )


class MessagesBody(CountBody, SamplingBody):
    RULES: ClassVar = {
        **CountBody.RULES,
        **SamplingBody.RULES,
        **harmless("metadata", "service_tier", "inference_geo"),
        **harmless("fallbacks", "fallback_credit_token"),  # They apply after a refusal by policy, and there is none.
        "diagnostics": {"previous_message_id": Noticed("replies have no cache diagnostics")},
        "container": Refused(NO_HOSTED_TOOLS),
        "compaction": Refused(NO_COMPACTION),
        "thread": Refused(NO_STATE),
        "resumption": Refused(NO_STATE, ({"type": "disabled"},)),
        "server_timeout_minutes": Refused("a request runs until it ends or its client leaves"),
    }

    max_tokens: int
    stop_sequences: Items[str] | None = None
    output_format: Format | None = None  # Older clients send `output_config.format` here.

    def formats(self) -> dict[str, Format | None]:
        return {"output_config": self.output_config.format, "output_format": self.output_format}

    def names(self) -> dict[str, str]:
        own = {"thinking_token_budget": "thinking.budget_tokens"} if self._own_budget() is not None else {}
        if self.stop_sequences:
            own["stop"] = "stop_sequences"
        return super().names() | own

    def sampling_params(self, defaults: dict[str, Any], **settled: Any) -> SamplingParams:
        budgets = {"thinking.budget_tokens": self._own_budget(), "thinking_token_budget": self.thinking_token_budget}
        own = {"stop": self._stop_strings(), "thinking_token_budget": agreed_value(budgets)}
        return super().sampling_params(defaults, **own | settled)

    def _stop_strings(self) -> str | list[str] | None:
        """Return the strings of both `stop_sequences` and vLLM's `stop`, since a reply can end at any of them."""
        if not (self.stop_sequences and self.stop):
            return self.stop_sequences or self.stop
        others = [self.stop] if isinstance(self.stop, str) else self.stop
        return list(dict.fromkeys(self.stop_sequences + others))

    def _own_budget(self) -> int | None:
        """Return the protocol's own thinking budget, if the request gives one."""
        return self.thinking.budget_tokens if self.thinking else None
