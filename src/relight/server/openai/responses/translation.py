"""Translates a request to `/v1/responses`, with its stored history, into the front's terms."""

import time
import uuid
from functools import partial
from typing import NamedTuple

from relight.core import checks
from relight.server.encoding import Json
from relight.server.field_rules import notices
from relight.server.inputs import GenerationInputs
from relight.server.openai.responses.body import ResponsesBody
from relight.server.openai.responses.history import whole_history
from relight.server.openai.responses.items import Item
from relight.server.openai.responses.reply_encoding import as_stored
from relight.server.openai.responses.tiered_store import TieredStore
from relight.server.openai.responses.writer import Keeping, ResponsesWriter
from relight.server.served import ServedModel, Translation

ECHOED = {"background", "instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "previous_response_id"}
NOT_KEPT = Keeping(new_id=lambda prefix: f"{prefix}_{uuid.uuid4().hex[:24]}", save=lambda reply: False)


class Ids(NamedTuple):
    """Whoever knows a stored reply's id can read the conversation. So no client chooses it, and no log shows it."""

    reply: str
    logged: str  # in the log, crash records and traces


def translate(body: ResponsesBody, served: ServedModel, store: TieredStore) -> Translation:
    served.name_for(body.model)
    history = whole_history(body, store, served.options.max_body_bytes)
    keeping = NOT_KEPT
    logged_id = reply_id = served.reply_id("resp_")
    if body.store and store.is_on:
        keeping = Keeping(store.new_id, partial(_save, store, history.encoded), store.journals_all)
        reply_id = store.new_id("resp")
    return translate_items(body, history.items, served, Ids(reply_id, logged_id), int(time.time()), keeping)


def translate_items(
    body: ResponsesBody, items: list[Item], served: ServedModel, ids: Ids, created_at: int, keeping: Keeping
) -> Translation:
    """Translate a request whose whole history is `items`."""
    name, config = served.name_for(body.model), served.llm.generation_config
    body = body.model_copy(update={"input": items})
    limit = body.output_limit()
    if limit is None:
        limit = config.max_tokens
    logprobs = body.num_top_logprobs(served.llm.options.max_logprobs)
    params = body.sampling_params(config.sampling, max_tokens=limit, logprobs=logprobs)
    transcript = body.transcript()
    conversation = body.chat_request(transcript).conversation(served, body.model)

    head: Json = {"id": ids.reply, "object": "response", "created_at": created_at, "model": name}
    head |= {"temperature": params.temperature, "top_p": params.top_p, "store": keeping is not NOT_KEPT}
    writer = ResponsesWriter(conversation, served, head | _echoed(body), transcript.origins, keeping)
    inputs = GenerationInputs([conversation.as_prompt(**body.prompt_settings())], params)
    return Translation(
        ids.logged, inputs, writer, note_prompts=writer.note_prompts, waits_for_disk=keeping.waits_for_disk
    )


def _echoed(body: ResponsesBody) -> Json:
    """Return the fields that a reply repeats from its request. Tools that were passed over are left out."""
    tools = [_echoed_tool(tool.model_dump()) for tool in body.tools if tool.offered()]
    choice = body.tool_choice if isinstance(body.tool_choice, str) else body.tool_choice.model_dump(exclude_none=True)
    checks.json_object("metadata", body.metadata)
    checks.json_object("tools", {"tools": tools})
    checks.json_object("tool_choice", {"tool_choice": choice})
    return body.model_dump(include=ECHOED) | {"tools": tools, "tool_choice": choice}


def _echoed_tool(tool: Json) -> Json:
    """Leave out the fields that a tool's class declares for other types than this one."""
    if tool["type"] in ("local_shell", "apply_patch"):
        return {"type": tool["type"]}
    if tool["type"] == "custom" and tool["format"]["type"] == "text":
        return tool | {"format": {"type": "text"}}
    return tool | {"tools": list(map(_echoed_tool, tool["tools"]))} if tool["type"] == "namespace" else tool


def _save(store: TieredStore, inputs: list[bytes], reply: Json) -> bool:
    is_stored = store.put(reply["id"], *as_stored(inputs, reply))
    if not is_stored:
        notices.warn(
            "a response was not stored: with its history, it is over its key's share of --response-store-bytes"
        )
    return is_stored
