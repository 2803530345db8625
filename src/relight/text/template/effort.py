"""Puts a request's wish to reason more or less into a chat template's own terms."""

from typing import Any

from relight.text.template.traits import EFFORTS, TemplateTraits


def translate_effort(variables: dict[str, Any], traits: TemplateTraits) -> tuple[dict[str, Any], list[str]]:
    """Translate `reasoning_effort` and `enable_thinking`. Also return those of the two that can have no effect."""
    effort, is_on = variables.get("reasoning_effort"), variables.get("enable_thinking")
    if effort is None and is_on is None:
        return variables, []
    translated, switch, efforts = dict(variables), traits.thinking_switch, traits.efforts
    if switch:
        translated.setdefault(switch, effort != "none" if is_on is None else is_on)
    elif effort is None:
        effort = _effort_for_switch(is_on=bool(is_on), efforts=efforts)
    if effort in EFFORTS and efforts:
        translated["reasoning_effort"] = _nearest(effort, efforts)
    given = [name for name in variables if name in ("reasoning_effort", "enable_thinking")]
    return translated, [] if switch or efforts else given


def _effort_for_switch(*, is_on: bool, efforts: tuple[str, ...]) -> str | None:
    """Return the effort that turns reasoning on or off. A template that always reasons keeps its default for on."""
    if not is_on:
        return "none"
    return "high" if "none" in efforts else None


def _nearest(effort: str, efforts: tuple[str, ...]) -> str:
    """Return the nearest effort that the template takes, and of two the higher. Only `none` turns reasoning off."""
    candidates = [each for each in efforts if each != "none" or effort == "none"] or list(efforts)
    return min(reversed(candidates), key=lambda each: abs(EFFORTS.index(each) - EFFORTS.index(effort)))
