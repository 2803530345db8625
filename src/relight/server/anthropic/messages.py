"""`POST /v1/messages` and `POST /v1/messages/count_tokens`."""

import json
from collections.abc import Iterator

from fastapi import APIRouter, Response

from relight.server.anthropic.body import CountBody, MessagesBody
from relight.server.blocks import Block, BlockWriter
from relight.server.encoding import Json, json_response
from relight.server.inputs import GenerationInputs
from relight.server.served import Served, ServedModel, Translation
from relight.text.chat import Conversation

router = APIRouter()

# For each kind of block: the type of its deltas, and their field.
DELTAS = {
    "text": ("text_delta", "text"),
    "reasoning": ("thinking_delta", "thinking"),
    "call": ("input_json_delta", "partial_json"),
}


@router.post("/v1/messages")
async def message(body: MessagesBody, served: Served) -> Response:
    return await served.generate(body, translate)


def translate(body: MessagesBody, served: ServedModel) -> Translation:
    head = {"id": served.reply_id("msg_"), "model": served.name_for(body.model)}
    params = body.sampling_params(served.llm.generation_config.sampling)
    conversation = body.chat_request().conversation(served, body.model)
    prompt = conversation.as_prompt(**body.prompt_settings())
    return Translation(head["id"], GenerationInputs([prompt], params), MessagesWriter(conversation, head))


@router.post("/v1/messages/count_tokens")
async def count_tokens(body: CountBody, served: Served) -> Response:
    served.name_for(body.model)
    ids = await served.tokenize(lambda: body.chat_request().conversation(served, body.model).as_prompt())
    return json_response({"input_tokens": len(ids)})


class MessagesWriter(BlockWriter):
    def __init__(self, conversation: Conversation, head: Json) -> None:
        super().__init__(conversation)
        self._head = head | {"type": "message", "role": "assistant"}

    def reply(self) -> Json:
        return self._head | {"content": list(map(_content, self.blocks)), **self._ending(), "usage": self._usage()}

    def first_chunks(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self.reply()}

    def opened(self, block: Block) -> Iterator[Json]:
        yield {"type": "content_block_start", "index": block.index, "content_block": _content(block)}

    def grown(self, block: Block, text: str) -> Iterator[Json]:
        kind, field = DELTAS[block.kind]
        yield {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, field: text}}

    def closed(self, block: Block) -> Iterator[Json]:
        if block.kind == "reasoning":  # Without this event, the Vercel AI SDK drops the thinking from its history.
            delta = {"type": "signature_delta", "signature": ""}
            yield {"type": "content_block_delta", "index": block.index, "delta": delta}
        yield {"type": "content_block_stop", "index": block.index}

    def last_chunks(self) -> Iterator[Json]:
        yield {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        yield {"type": "message_stop"}

    def keep_alive(self) -> Iterator[bytes]:
        # Claude Code gives up after 10 minutes of nothing but pings, while even an empty delta resets its timer.
        return self.framing.frame(self.grown(self.open_block, "") if self.open_block else [{"type": "ping"}])

    def failure(self, body: Json) -> list[Json]:
        return [body]

    def _usage(self) -> Json:
        # The three counts of input add up to the prompt. Caching is automatic, so none of it counts as a creation.
        return {
            "input_tokens": self.prompt_tokens - self.cached_tokens,
            "cache_read_input_tokens": self.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": self.output_tokens,
        }

    def _ending(self) -> Json:
        if self.finish_reason is None:
            return {"stop_reason": None, "stop_sequence": None}
        if self.finish_reason != "stop":
            return {"stop_reason": "max_tokens", "stop_sequence": None}
        if isinstance(self.stop_reason, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": self.stop_reason}
        called = any(block.kind == "call" for block in self.blocks)
        return {"stop_reason": "tool_use" if called else "end_turn", "stop_sequence": None}


def _content(block: Block) -> Json:
    if block.kind == "text":
        return {"type": "text", "text": block.text}
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": block.text, "signature": ""}
    arguments = json.loads(block.text) if block.pieces else {}
    return {"type": "tool_use", "id": f"toolu_{block.id}", "name": block.name, "input": arguments}
