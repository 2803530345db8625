"""What a fine-tune's tokenizer files say of its chats: the templates, and the token that ends a reply."""

from pathlib import Path
from typing import NamedTuple

import jinja2
import msgspec

from relight.core.errors import StartupError
from relight.front.checkpoint import hub


class ChatFiles(NamedTuple):
    templates: dict[str, str]  # by transformers' names for them
    eos_token: str | None

    def template(self, *, has_tools: bool) -> str | None:
        return (has_tools and self.templates.get("tool_use")) or self.templates.get("default")


class _NamedTemplate(msgspec.Struct):
    name: str
    template: str


class _AddedToken(msgspec.Struct):
    content: str


class _TokenizerConfig(msgspec.Struct):
    chat_template: str | list[_NamedTemplate] | None = None
    eos_token: str | _AddedToken | None = None


def read_chat_files(folder: Path) -> ChatFiles:
    """Read an adapter's folder. As in transformers, templates in files of their own replace the config's."""
    config_file, default_file = folder / "tokenizer_config.json", folder / "chat_template.jinja"
    files = {"default": default_file} if default_file.is_file() else {}
    files |= {file.stem: file for file in folder.glob(hub.NAMED_TEMPLATES)}
    try:
        config = msgspec.convert(hub.read_optional_json(config_file), _TokenizerConfig)
        templates = {name: file.read_text("utf-8-sig") for name, file in files.items()}
    except (OSError, ValueError) as error:
        raise StartupError(f"cannot read its tokenizer's files: {error}") from None
    if not templates and isinstance(config.chat_template, str):
        templates = {"default": config.chat_template}
    elif not templates and isinstance(config.chat_template, list):
        templates = {each.name: each.template for each in config.chat_template}
    for name, template in templates.items():
        _check_syntax(name, template)
    eos = config.eos_token
    return ChatFiles(templates, eos.content if isinstance(eos, _AddedToken) else eos)


def _check_syntax(name: str, template: str) -> None:
    from transformers.utils.chat_template_utils import render_jinja_template

    try:
        render_jinja_template([], chat_template=template)  # With no conversation, it only compiles.
    except jinja2.TemplateSyntaxError as error:
        raise StartupError(f"its chat template {name!r} is not valid Jinja: line {error.lineno}: {error}") from None
