"""Declares the input items of a Responses request. Each adds itself to a `Transcript`.

An agent's history only grows, so one refused item would end its conversation. An item is refused only if it holds
something that the model cannot read, and whose loss would change the answer.
"""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BaseModel, ConfigDict

from relight.server.body import Format, Items, JsonObject
from relight.server.by_type import ByType
from relight.server.encoding import Json
from relight.server.field_rules import Noticed, Refused, harmless
from relight.server.history import image_content, json_text, prefixed, without_fields
from relight.server.openai.custom_tools import wrap_input
from relight.server.openai.responses.parts import ImagePart, Parts, TextParts, content_of, text_of
from relight.server.openai.responses.tool_choice import Reference
from relight.server.openai.responses.tools import Tool, function_name
from relight.server.openai.responses.transcript import Transcript
from relight.server.shared_rules import ENCRYPTED, NO_COMPACTION, NO_VIDEO, ONE_WAY_TO_REASON

# These describe an item of an earlier reply, and say nothing to the model.
BOOKKEEPING = "id", "status", "caller", "agent", "async", "created_by"
RESULT_FIELDS = "results", "result", "outputs", "output", "error"
REFUSED_ITEMS = {
    "video_read_call_output": NO_VIDEO,
    "compaction": ENCRYPTED,
    "compaction_trigger": NO_COMPACTION,
}


class BaseItem(JsonObject):
    PREFIX: ClassVar = "input."
    RULES: ClassVar = harmless(*BOOKKEEPING)


class Message(BaseItem):
    RULES: ClassVar = BaseItem.RULES | {"phase": Noticed("commentary and final answers are shown to the model alike")}

    type: Literal["message"] = "message"
    role: str | None = None
    content: str | Parts = ""

    def add_to(self, transcript: Transcript) -> None:
        transcript.add_message(self.role, content_of(self.content))


class AgentMessage(BaseItem):
    type: Literal["agent_message"]
    author: str = ""
    recipient: str = ""
    content: str | Parts = ""

    def add_to(self, transcript: Transcript) -> None:
        heading = f"Message from {self.author} to {self.recipient}:\n"
        transcript.add_message("user", prefixed(heading, content_of(self.content)))


class Reasoning(BaseItem):
    RULES: ClassVar = BaseItem.RULES | harmless("encrypted_content")

    type: Literal["reasoning"]
    content: str | TextParts = ""
    summary: TextParts | None = None

    def add_to(self, transcript: Transcript) -> None:
        transcript.add_reasoning(text_of(self.content or self.summary or ""))


class FunctionCall(BaseItem):
    RULES: ClassVar = BaseItem.RULES | harmless("parsed_arguments")

    type: Literal["function_call"]
    call_id: str = ""
    name: str = ""
    namespace: str | None = None
    arguments: str = ""

    def add_to(self, transcript: Transcript) -> None:
        transcript.add_call(self.call_id, function_name(self.namespace, self.name), self.arguments)


class CustomCall(BaseItem):
    type: Literal["custom_tool_call"]
    call_id: str = ""
    name: str = ""
    namespace: str | None = None
    input: str = ""

    def add_to(self, transcript: Transcript) -> None:
        transcript.add_call(self.call_id, function_name(self.namespace, self.name), wrap_input(self.input))


class CallOutput(BaseItem):
    type: Literal["function_call_output", "custom_tool_call_output"]
    call_id: str = ""
    name: str = ""
    namespace: str | None = None
    output: str | Parts = ""

    def add_to(self, transcript: Transcript) -> None:
        name = function_name(self.namespace, self.name) if self.name else ""
        transcript.add_result(self.call_id, content_of(self.output), name)


class ComputerOutput(BaseItem):
    RULES: ClassVar = BaseItem.RULES | harmless("acknowledged_safety_checks")

    type: Literal["computer_call_output"]
    call_id: str = ""
    output: ImagePart

    def add_to(self, transcript: Transcript) -> None:
        transcript.add_result(self.call_id, content_of([self.output]))


class BuiltinCall(BaseItem):
    """A call to a tool whose type is its name. Each type keeps the arguments in a field of its own."""

    RULES: ClassVar = BaseItem.RULES | harmless("execution", "environment")

    type: Literal["shell_call", "local_shell_call", "apply_patch_call", "tool_search_call"]
    call_id: str = ""
    action: Json | None = None
    operation: Json | None = None
    arguments: Any = None

    def add_to(self, transcript: Transcript) -> None:
        arguments = self.operation or self.arguments or {}
        if self.action:
            arguments = {name: value for name, value in without_fields(self.action, "type").items() if value != {}}
        transcript.add_call(self.call_id, self.type.removesuffix("_call"), arguments)


class BuiltinOutput(BaseItem):
    RULES: ClassVar = BaseItem.RULES | harmless("max_output_length")

    type: Literal["shell_call_output", "local_shell_call_output", "apply_patch_call_output"]
    id: str = ""  # A local shell's output names its call here.
    call_id: str = ""
    status: str = ""
    output: str | Items[Json] = ""

    def add_to(self, transcript: Transcript) -> None:
        text = self.output if isinstance(self.output, str) else json_text(self.output)
        label = "Error: " if self.status == "failed" else ""
        transcript.add_result(self.call_id or self.id, label + (text or self.status))


class ToolSearchOutput(BaseItem):
    RULES: ClassVar = BaseItem.RULES | harmless("execution")

    type: Literal["tool_search_output"]
    call_id: str = ""
    tools: Items[Tool] = []  # noqa: RUF012

    def add_to(self, transcript: Transcript) -> None:
        transcript.add_result(self.call_id, transcript.add_tools(self.tools) or "No tools were found.")


class AdditionalTools(BaseItem):
    type: Literal["additional_tools"]
    role: Literal["developer"] = "developer"
    tools: Items[Tool] = []  # noqa: RUF012

    def add_to(self, transcript: Transcript) -> None:
        transcript.add_note(transcript.add_tools(self.tools))


class ToolEntry(JsonObject):
    PREFIX: ClassVar = "input.tools."

    definition: Tool | None = None
    reference: Reference | None = None

    def add_to(self, transcript: Transcript) -> str:
        if self.reference:
            return transcript.toolbox.add_by_name(self.reference.function_names(transcript.namespaces))
        return transcript.add_tools([self.definition] if self.definition else [])


class ToolsUpdate(JsonObject):
    PREFIX: ClassVar = "input.tools."

    add: Items[ToolEntry] = []  # noqa: RUF012
    remove: Items[Reference] = []  # noqa: RUF012
    replace: Items[ToolEntry] | None = None


class ReasoningUpdate(JsonObject):
    PREFIX: ClassVar = "input.reasoning."
    RULES: ClassVar = {"experimental": Refused(ONE_WAY_TO_REASON, ({},))}

    effort: str | None = None


class TextUpdate(JsonObject):
    PREFIX: ClassVar = "input.text."

    format: Format | None = None


class ConfigurationUpdate(BaseItem):
    """Changes the tools from here on. The request's body reads the latest effort and format."""

    type: Literal["configuration_update"]
    reasoning: ReasoningUpdate = ReasoningUpdate()
    text: TextUpdate = TextUpdate()
    tools: ToolsUpdate = ToolsUpdate()

    def add_to(self, transcript: Transcript) -> None:
        update, toolbox = self.tools, transcript.toolbox
        notes = [] if update.replace is None else [toolbox.remove_all()]
        notes += [toolbox.remove(tool.function_names(transcript.namespaces)) for tool in update.remove]
        notes += [entry.add_to(transcript) for entry in update.add + (update.replace or [])]
        transcript.add_note("\n".join(filter(None, notes)))


class OpaqueItem(BaseModel):
    """What a tool did that this server does not have. The model is shown all of its fields, as JSON."""

    model_config = ConfigDict(extra="allow")

    def _fields(self) -> Json:
        return without_fields(self.model_extra or {}, *BOOKKEEPING, "call_id", "fingerprint")

    def _call_id(self) -> object:
        given = self.model_extra or {}
        return given.get("call_id") or given.get("id") or ""


class HostedRun(OpaqueItem):
    """A call that holds its own result."""

    type: Literal["web_search_call", "file_search_call", "code_interpreter_call", "mcp_call"]

    def add_to(self, transcript: Transcript) -> None:
        fields = self._fields()
        result = {name: fields.pop(name) for name in RESULT_FIELDS if name in fields}
        transcript.add_call(self._call_id(), self.type.removesuffix("_call"), fields)
        transcript.add_result(self._call_id(), json_text(result) if result else "The result is not in the history.")


class GeneratedImage(OpaqueItem):
    """A call that holds the image that it made, in base64."""

    type: Literal["image_generation_call"]
    result: str | None = None

    def add_to(self, transcript: Transcript) -> None:
        transcript.add_call(self._call_id(), "image_generation", self._fields())
        image = self.result and image_content(f"data:;base64,{self.result}")
        transcript.add_result(self._call_id(), image or "The result is not in the history.")


class HostedCall(OpaqueItem):
    type: Literal[
        "computer_call", "clock_call", "multi_agent_call", "program", "video_metadata_call", "video_read_call"
    ]

    def add_to(self, transcript: Transcript) -> None:
        transcript.add_call(self._call_id(), self.type.removesuffix("_call"), self._fields())


class HostedOutput(OpaqueItem):
    type: Literal["clock_call_output", "multi_agent_call_output", "program_output", "video_metadata_call_output"]

    def add_to(self, transcript: Transcript) -> None:
        transcript.add_result(self._call_id(), json_text(self._fields()))


class HostedEvent(OpaqueItem):
    type: Literal[
        "mcp_list_tools", "mcp_approval_request", "mcp_approval_response", "current_time_reminder", "reasoning_deadline"
    ]

    def add_to(self, transcript: Transcript) -> None:
        transcript.add_note(f"{self.type}: {json_text(self._fields())}")


class ItemReference(JsonObject):
    PREFIX: ClassVar = "input."

    type: Literal["item_reference"] = "item_reference"
    id: str

    def add_to(self, transcript: Transcript) -> None:
        raise AssertionError("a reference must be replaced with its stored item before it is translated")


def _type_of_untyped(item: Json) -> str:
    return "item_reference" if "id" in item and "role" not in item else "message"


Item = Annotated[
    Message | AgentMessage | Reasoning | FunctionCall | CustomCall | CallOutput | BuiltinCall | BuiltinOutput
    | ToolSearchOutput | AdditionalTools | ConfigurationUpdate | HostedRun | HostedCall | HostedOutput | HostedEvent
    | ComputerOutput | GeneratedImage | ItemReference,
    ByType(REFUSED_ITEMS, _type_of_untyped),
]  # fmt: skip
