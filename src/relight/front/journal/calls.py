"""The journal of one call of `LLM.generate`. Its outputs are not stored: they are made from the tokens again."""

import dataclasses
import sqlite3
from collections.abc import Mapping
from pathlib import Path

import msgspec

from relight.core.params import SamplingParams
from relight.front.inputs.prompts import Prompt
from relight.front.journal import identity
from relight.front.journal.identity import Identity, brief, differences, digest, refusal
from relight.front.journal.journal import Journal
from relight.front.journal.objects import add_entry, add_object, select_objects
from relight.front.journal.values import unpack
from relight.front.request import Request
from relight.text.chat import Conversation
from relight.text.parts import without_pictures

USE = "LLM.generate"
DEFAULTS = dataclasses.asdict(SamplingParams())
FORM_ONLY = "flat_logprobs", "output_kind"  # they change no token and no text


class Asked(msgspec.Struct):
    """What a call asked for with one prompt."""

    prompt: str  # a digest
    params: dict[str, str]  # those that are not at their defaults, so that a later release may add fields
    images: str = ""  # a digest, if the prompt has any
    adapter: bytes = b""  # its hash


def resume_call(journal: Journal, own: Identity, prompts: list[Prompt], requests: list[Request], max_len: int) -> None:
    """Write a call's requests to a new journal, or give them what the same call has left in it."""
    changed: dict[int, dict[str, str]] = {}  # by the identity of the object, which most prompts share
    for request in requests:
        if id(request.params) not in changed:
            changed[id(request.params)] = _changed_fields(request.params)
    pairs = zip(prompts, requests, strict=True)
    asked = [
        Asked(
            _prompt_digest(prompt, request), changed[id(request.params)], _images_digest(request), request.adapter_hash
        )
        for prompt, request in pairs
    ]

    def resume(db: sqlite3.Connection) -> None:
        identity.bind(db, journal.path, USE, own)
        for entry, request in zip(_entries(db, journal.path, asked), requests, strict=True):
            trail = journal.trails.load(db, entry)
            trail.attach([request], max_len)
            journal.trails.save(db, trail)

    journal.accept(resume).result()


def _entries(db: sqlite3.Connection, path: Path, asked: list[Asked]) -> list[int]:
    """Return the entry of each prompt. Add them if the journal is new, and refuse it if it has others."""
    call = next(select_objects(db, int, "kind = 'call'"), None)
    if call is None:
        call_id = add_object(db, "call", "call", "", len(asked))
        return [add_entry(db, call_id, number, each) for number, each in enumerate(asked)]
    if call.data != len(asked):
        raise refusal(path, f"other prompts: it has {call.data}, and this call has {len(asked)}")
    entries = []
    rows = db.execute("SELECT id, request FROM entries WHERE object = ? ORDER BY id", [call.id])
    for number, ((entry, request), now) in enumerate(zip(rows, asked, strict=True)):
        saved = unpack(request, Asked)
        if saved.prompt != now.prompt:
            raise refusal(path, f"other prompts: prompt {number} differs")
        if saved.images != now.images:
            raise refusal(path, f"other prompts: an image of prompt {number} differs")
        if saved.adapter != now.adapter:
            raise refusal(path, f"other adapters: that of prompt {number} differs")
        if saved.params != now.params:
            defaults = {name: brief(DEFAULTS.get(name)) for name in saved.params | now.params}
            changes = differences(defaults | saved.params, defaults | now.params)
            raise refusal(path, f"other sampling parameters: for prompt {number}, {changes}")
        entries.append(entry)
    return entries


def _changed_fields(params: SamplingParams) -> dict[str, str]:
    fields = dataclasses.asdict(params)
    if shape := fields["structured_outputs"]:
        fields["structured_outputs"] = {name: value for name, value in shape.items() if value not in (None, False)}
    return {name: brief(value) for name, value in fields.items() if value != DEFAULTS[name] and name not in FORM_ONLY}


def _images_digest(request: Request) -> str:
    spans = request.samples[0].record.images
    return digest([span.image.hash.hex() for span in spans]) if spans else ""


def _prompt_digest(prompt: Prompt, request: Request) -> str:
    """Identify a prompt. A conversation counts as it was given, since its template may write today's date.

    Its pictures count by their content alone, since a signed URL or an object's address differs from run to run.
    """
    chat = prompt.get("conversation") if isinstance(prompt, Mapping) else None
    if not isinstance(chat, Conversation):
        return digest(request.prompt_ids)
    ending = chat.add_generation_prompt, chat.continue_final_message
    return digest([without_pictures(chat.messages), ending, chat.tools, chat.template, chat.template_kwargs])
