"""`POST /v1/responses`, with no stored state."""

import itertools
import time
import uuid
from collections.abc import Iterator
from functools import partial
from typing import Annotated, NamedTuple

from fastapi import APIRouter, Header, Response

from relight.core import checks
from relight.server.blocks import Block, BlockWriter
from relight.server.encoding import Json
from relight.server.openai.responses_body import ResponsesBody
from relight.server.served import Served, ServedModel, Translation
from relight.text.chat import Conversation
from relight.text.tokenizer import Tokenizer

router = APIRouter()

ECHOED = "instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "tool_choice", "tools"


class ItemNames(NamedTuple):
    """What the protocol calls one kind of block."""

    type: str
    id_prefix: str
    event: str


ITEMS = {
    "text": ItemNames("message", "msg", "output_text"),
    "reasoning": ItemNames("reasoning", "rs", "reasoning_text"),
    "call": ItemNames("function_call", "fc", "function_call_arguments"),
}


@router.post("/v1/responses")
async def respond(
    body: ResponsesBody, served: Served, x_request_id: Annotated[str | None, Header()] = None
) -> Response:
    return await served.generate(body, partial(_translate, body, served, x_request_id))


def _translate(body: ResponsesBody, served: ServedModel, request_id: str | None) -> Translation:
    name, config = served.name_for(body.model), served.llm.generation_config
    limit = next((n for n in (body.max_output_tokens, body.max_tokens) if n is not None), config.max_tokens)
    params = body.sampling_params(config.sampling, max_tokens=limit)
    conversation = body.chat_request().conversation(served)
    checks.json_object("metadata", body.metadata)
    reply_id = f"resp_{request_id or uuid.uuid4().hex}"
    head: Json = {"id": reply_id, "object": "response", "created_at": int(time.time())}
    head |= {"model": name, "temperature": params.temperature, "top_p": params.top_p, "store": False}
    head |= body.model_dump(include=set(ECHOED))
    writer = ResponsesWriter(conversation, head, served.llm.prompt_tokenizer.need_tokenizer("input"))
    return Translation(reply_id, [conversation.as_prompt(**body.prompt_settings())], params, writer)


class ResponsesWriter(BlockWriter):
    def __init__(self, conversation: Conversation, head: Json, tokenizer: Tokenizer) -> None:
        super().__init__(conversation)
        self._tokenizer = tokenizer
        self._head = head
        self._numbers = itertools.count()
        self._is_announced = False

    def reply(self) -> Json:
        cut = self.finish_reason == "length"
        status = "completed" if self.finish_reason else "in_progress"
        thought = "".join(block.text for block in self.blocks if block.kind == "reasoning")
        reasoning_tokens = len(self._tokenizer.encode(thought, add_special_tokens=False)) if thought else 0
        usage = {
            "input_tokens": self.prompt_tokens,
            "input_tokens_details": {"cached_tokens": self.cached_tokens},
            "output_tokens": self.output_tokens,
            "output_tokens_details": {"reasoning_tokens": min(reasoning_tokens, self.output_tokens)},
            "total_tokens": self.prompt_tokens + self.output_tokens,
        }
        return self._head | {
            "status": "incomplete" if cut else status,
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "error": None,
            "output": [self._item(block, closed=True) for block in self.blocks],
            "usage": usage if self.finish_reason else None,
        }

    def first_chunks(self) -> Iterator[Json]:
        if not self._is_announced:
            self._is_announced = True
            yield self._event("created", response=self.reply())
        yield self._event("in_progress", response=self.reply())

    def keep_alive(self) -> Iterator[bytes]:
        # Codex's idle timeout counts only events, and not comments.
        return self.framing.frame(self.first_chunks())

    def opened(self, block: Block) -> Iterator[Json]:
        yield self._event("output_item.added", output_index=block.index, item=self._item(block, closed=False))
        if block.kind != "call":
            yield self._event("content_part.added", **self._place(block), part=self._part(block))

    def grown(self, block: Block, text: str) -> Json:
        return self._event(f"{ITEMS[block.kind].event}.delta", **self._place(block), delta=text)

    def closed(self, block: Block) -> Iterator[Json]:
        whole = {"name": block.name, "arguments": block.text} if block.kind == "call" else {"text": block.text}
        yield self._event(f"{ITEMS[block.kind].event}.done", **self._place(block), **whole)
        if block.kind != "call":
            yield self._event("content_part.done", **self._place(block), part=self._part(block))
        yield self._event("output_item.done", output_index=block.index, item=self._item(block, closed=True))

    def last_chunks(self) -> Iterator[Json]:
        # Also when it is incomplete, as its status says: the SDK gives no final response after any other event.
        yield self._event("completed", response=self.reply())

    def failure(self, body: Json) -> Iterator[Json]:
        yield body | {"type": "error", "sequence_number": next(self._numbers)}

    def _event(self, event: str, **fields: object) -> Json:
        return {"type": f"response.{event}", "sequence_number": next(self._numbers), **fields}

    def _place(self, block: Block) -> Json:
        """Make the fields by which an event names its block."""
        place: Json = {"item_id": f"{ITEMS[block.kind].id_prefix}_{block.id}", "output_index": block.index}
        if block.kind != "call":
            place["content_index"] = 0
        if block.kind == "text":
            place["logprobs"] = []
        return place

    def _part(self, block: Block) -> Json:
        part = {"type": ITEMS[block.kind].event, "text": block.text}
        return {**part, "annotations": []} if block.kind == "text" else part

    def _item(self, block: Block, *, closed: bool) -> Json:
        status = "in_progress"
        if closed:
            status = "incomplete" if block.cut else "completed"
        item = {"type": ITEMS[block.kind].type, "id": self._place(block)["item_id"], "status": status}
        if block.kind == "call":
            return item | {"call_id": f"call_{block.id}", "name": block.name, "arguments": block.text}
        rest: Json = {"role": "assistant"} if block.kind == "text" else {"summary": []}
        return item | rest | {"content": [self._part(block)] if closed else []}
