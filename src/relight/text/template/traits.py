"""Finds out what a chat template does, by what it renders for sample conversations. Its source is never read."""

import functools
from collections.abc import Callable
from typing import Any

from relight.text.formats import REPLY_FORMATS
from relight.text.formats.base import ReplyFormat
from relight.text.formats.hermes import HERMES
from relight.text.formats.phi4_mini import PHI4_MINI
from relight.text.formats.reasoning import REASONING_FORMATS, ReasoningFormat
from relight.text.formats.tool import Call
from relight.text.parts import text_part

Message = dict[str, Any]
# It takes messages and the template's variables, and raises whatever the template raises.
Render = Callable[..., str]

EFFORTS = "none", "minimal", "low", "medium", "high", "xhigh", "max"
THINKING_SWITCHES = "enable_thinking", "thinking"

CALL = Call("sample_tool", '{"place": "Sample Town"}')
PARAMETERS = {"type": "object", "properties": {"place": {"type": "string", "description": "Where."}}, "required": []}
TOOLS = [{"type": "function", "function": {"name": CALL.name, "description": "SAMPLE_TOOL", "parameters": PARAMETERS}}]
IMAGE_PART = {"type": "image"}
BEFORE_PICTURE, AFTER_PICTURE = "SAMPLE_BEFORE", "SAMPLE_AFTER"


def _said(role: str, number: int = 0) -> Message:
    return {"role": role, "content": f"SAMPLE_{role.upper()}_{number}"}


SYSTEM, QUESTION, ANSWER, NEXT_QUESTION = _said("system"), _said("user"), _said("assistant"), _said("user", 1)
WITH_PICTURE = {"content": [text_part(BEFORE_PICTURE), IMAGE_PART, text_part(AFTER_PICTURE)]}


class TemplateTraits:
    """Says what one chat template can show. Each trait is found when it is first needed."""

    def __init__(self, render: Render) -> None:
        self._render = render

    @functools.cached_property
    def sample_prompt(self) -> str:
        """What it renders for a plain question."""
        return self._try([QUESTION])

    @property
    def is_usable(self) -> bool:
        """Whether it renders a plain question. If not, it needs variables, or refuses everything."""
        return bool(self.sample_prompt)

    @functools.cached_property
    def shows_system(self) -> bool:
        return self._shows([SYSTEM, QUESTION])

    @functools.cached_property
    def shows_system_alone(self) -> bool:
        return self._shows([SYSTEM])

    @functools.cached_property
    def repeats_system(self) -> bool:
        return self._shows([SYSTEM, _said("system", 1), QUESTION])

    @functools.cached_property
    def takes_assistant_first(self) -> bool:
        return bool(self._try([ANSWER, QUESTION]))

    @functools.cached_property
    def keeps_system_first(self) -> bool:
        """Whether the system message stays at the start, and is shown also when a result ends the conversation."""
        exchange = self._exchange(0) if self.shows_calls and self.shows_results else []
        return self._shows([SYSTEM, QUESTION, ANSWER, NEXT_QUESTION, *exchange])

    @functools.cached_property
    def shows_late_system(self) -> bool:
        """Whether a system message may stand anywhere, and is shown in its place."""
        late = _said("system", 1)
        exchange = self._exchange(0) if self.shows_calls else []
        return self._shows(
            [SYSTEM, QUESTION, late, ANSWER, _said("system", 2), NEXT_QUESTION, *exchange, _said("system", 3)]
        )

    @functools.cached_property
    def knows_developer(self) -> bool:
        """Whether that role is shown, neither as the system's nor as any made-up role would be."""
        developer, system, made_up = (
            self._try([QUESTION, ANSWER, SYSTEM | {"role": role}, NEXT_QUESTION])
            for role in ("developer", "system", "madeuprol")
        )
        return SYSTEM["content"] in developer and developer not in (system, made_up.replace("madeuprol", "developer"))

    @functools.cached_property
    def repeats_roles(self) -> bool:
        return self._shows([QUESTION, NEXT_QUESTION, ANSWER, _said("assistant", 1), _said("user", 2)])

    @functools.cached_property
    def takes_empty_content(self) -> bool:
        exchange = self._exchange(0) if self.shows_calls else []
        empty = [message | {"content": ""} for message in (ANSWER, NEXT_QUESTION, *exchange)]
        return bool(self._try([QUESTION, *empty]))

    @functools.cached_property
    def shows_tools(self) -> bool:
        return CALL.name in self._try([QUESTION], tools=TOOLS)

    @functools.cached_property
    def shows_tools_of_system(self) -> bool:
        """Whether it takes the tools as a text in the system message, as Phi-4-mini's does."""
        return CALL.name in self._try([SYSTEM | {"tools": CALL.name}, QUESTION])

    @functools.cached_property
    def takes_arguments_as_text(self) -> bool:
        as_object, as_text = (self._try([QUESTION, *_exchange(0, as_text=each)]) for each in (False, True))
        return bool(as_text) and not as_object

    @functools.cached_property
    def form(self) -> ReplyFormat | None:
        """The format of its calls. That is Hermes's if it has none, and None if it has an unknown one."""
        rendered = self._try([QUESTION, *self._exchange(0)]).partition(QUESTION["content"])[2]
        for form in REPLY_FORMATS:
            if form.recognises(rendered, CALL) or (form.result_marker and form.result_marker in rendered):
                return form
        if self.shows_tools_of_system:
            return PHI4_MINI
        with_tools = self._try([QUESTION], tools=TOOLS)
        teaches_hermes = all(marker in with_tools for marker in HERMES.markers)
        return HERMES if teaches_hermes or not self.shows_tools else None

    @functools.cached_property
    def shows_calls(self) -> bool:
        """Whether it writes past calls, also beside text, in the format that the model is to use."""
        asking, result = self._exchange(0)
        rendered = self._try([QUESTION, asking | ANSWER, result]).partition(QUESTION["content"])[2]
        return self.form.recognises(rendered, CALL) if self.form else CALL.name in rendered

    @functools.cached_property
    def shows_results(self) -> bool:
        """Whether it knows the role `tool`. One that knows no calls prints any role, which its model has never seen."""
        asking, result = self._exchange(0)
        if self.form is HERMES and not self.shows_tools and not self.shows_calls:
            return False
        return result["content"] in self._try([QUESTION, asking if self.shows_calls else ANSWER, result])

    @functools.cached_property
    def shows_parallel_calls(self) -> bool:
        (first, first_result), (second, second_result) = self._exchange(0), self._exchange(1, "other_tool")
        both = first | {"tool_calls": first["tool_calls"] + second["tool_calls"]}
        return "other_tool" in self._try([QUESTION, both, first_result, second_result])

    @functools.cached_property
    def shows_lone_results(self) -> bool:
        """Whether it shows a result that follows no call, and so has no id."""
        return self._shows([QUESTION, _said("tool")])

    @functools.cached_property
    def takes_user_after_result(self) -> bool:
        return self._shows([QUESTION, *self._exchange(0), NEXT_QUESTION])

    @functools.cached_property
    def puts_text_apart(self) -> bool:
        """Whether the text before a call is shown in its place only if it is a message of its own."""
        asking, result = self._exchange(0)
        if self._shows([QUESTION, asking | ANSWER, result]):
            return False
        return self._shows([QUESTION, ANSWER, asking, result, _said("assistant", 1), NEXT_QUESTION])

    @functools.cached_property
    def takes_text_beside_reasoning(self) -> bool:
        asking, result = self._exchange(0)
        return bool(self._try([QUESTION, asking | ANSWER | as_reasoning("SAMPLE_REASONING"), result]))

    @functools.cached_property
    def reasoning(self) -> ReasoningFormat | None:
        """The markers that it writes, or that it strips from past replies."""
        if self.form and self.form.own_reasoning:
            return self.form.own_reasoning
        asking, result = self._exchange(0)
        samples = [self._try([QUESTION], **{name: value}) for name in THINKING_SWITCHES for value in (True, False)]
        samples.append(self._try([QUESTION, asking | as_reasoning("SAMPLE_REASONING"), result]))
        samples.append(self._try([QUESTION, ANSWER | as_reasoning("SAMPLE_REASONING")], add_generation_prompt=False))
        for form in REASONING_FORMATS:
            reasoned = ANSWER | {"content": f"{form.opener}SAMPLE_REASONING{form.closer}{ANSWER['content']}"}
            rendered = self._try([QUESTION, reasoned, NEXT_QUESTION])
            is_stripped = ANSWER["content"] in rendered and "SAMPLE_REASONING" not in rendered
            if is_stripped or any(marker in sample for marker in form for sample in samples):
                return form
        return None

    @functools.cached_property
    def thinking_switch(self) -> str | None:
        """The variable that turns reasoning on and off."""
        return next((name for name in THINKING_SWITCHES if self.reads(name, True, False)), None)

    @functools.cached_property
    def efforts(self) -> tuple[str, ...]:
        """The values of `reasoning_effort` that it takes, from the lowest up. There are none if it does not read it."""
        if not self.reads("reasoning_effort", *EFFORTS):
            return ()
        known = self.form.efforts if self.form else ()
        return known or tuple(effort for effort in EFFORTS if self._try([QUESTION], reasoning_effort=effort))

    @functools.cached_property
    def picture_wording(self) -> str:
        """What it writes for a picture in a user's message, which is nothing if it has no place for one."""
        return self._try([QUESTION | WITH_PICTURE]).partition(BEFORE_PICTURE)[2].rpartition(AFTER_PICTURE)[0]

    def shows_pictures_of(self, role: str) -> bool:
        """Say whether a message of this role may have parts, of which it shows both the texts and the pictures."""
        return role in self._roles_with_pictures

    @functools.cached_property
    def _roles_with_pictures(self) -> set[str]:
        asking, result = self._exchange(0)
        samples = {
            "system": [SYSTEM | WITH_PICTURE, QUESTION],
            "user": [QUESTION | WITH_PICTURE],
            "assistant": [QUESTION, ANSWER | WITH_PICTURE, NEXT_QUESTION],
            "tool": [QUESTION, asking if self.shows_calls else ANSWER, result | WITH_PICTURE],
        }
        shown = BEFORE_PICTURE, self.picture_wording, AFTER_PICTURE
        prompts = {role: self._try(messages) for role, messages in samples.items()}
        return {role for role, prompt in prompts.items() if all(text in prompt for text in shown)}

    def in_own_shape(self, messages: list[Message]) -> list[Message]:
        """Make each string a part, for a template that reads nothing but parts, as some of vision models do."""
        return _as_parts(messages) if self._needs_parts else messages

    @functools.cached_property
    def _needs_parts(self) -> bool:
        def is_shown(messages: list[Message]) -> bool:
            return QUESTION["content"] in self._render_or_nothing(messages)

        return not is_shown([QUESTION]) and is_shown(_as_parts([QUESTION]))

    def reads(self, variable: str, *values: object) -> bool:
        """Say whether these values of a variable give different prompts."""
        return len({self._try([QUESTION], **{variable: value}) for value in values}) > 1

    def _exchange(self, number: int, name: str = CALL.name) -> list[Message]:
        return _exchange(number, name, as_text=self.takes_arguments_as_text)

    def _shows(self, messages: list[Message]) -> bool:
        """Say whether the prompt has the content of each message, in this order."""
        rendered = self._try(messages)
        places = [rendered.find(message["content"]) for message in messages if message["content"]]
        return min(places) >= 0 and places == sorted(places)

    def _try(self, messages: list[Message], **variables: Any) -> str:
        """Return the prompt, or nothing if the template refuses."""
        if self._needs_tools or any("tool_calls" in message for message in messages):
            variables["tools"] = TOOLS
        return self._render_or_nothing(self.in_own_shape(messages), **variables)

    @functools.cached_property
    def _needs_tools(self) -> bool:
        return not self._render_or_nothing(self.in_own_shape([QUESTION]))

    def _render_or_nothing(self, messages: list[Message], **variables: Any) -> str:
        try:
            return self._render(messages, **{"add_generation_prompt": True} | variables)
        except Exception:  # A template is a program, and may raise anything.
            return ""


def _as_parts(messages: list[Message]) -> list[Message]:
    return [
        each | {"content": [text_part(each["content"])]} if isinstance(each["content"], str) else each
        for each in messages
    ]


def as_reasoning(text: str) -> Message:
    """Return the keys of a message that has this reasoning. Each template reads one of them."""
    return {"reasoning": text, "reasoning_content": text, "thinking": text}


def _exchange(number: int, name: str = CALL.name, *, as_text: bool) -> list[Message]:
    """Return a message with one call, and its result."""
    function = {"name": name, "arguments": CALL.arguments if as_text else CALL.values}
    call = {"id": f"sample00{number}", "type": "function", "function": function}
    return [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        _said("tool", number) | {"tool_call_id": call["id"]},
    ]
