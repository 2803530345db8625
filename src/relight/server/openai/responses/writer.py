"""Words a reply as a response object, or as the events that build one."""

import hashlib
import itertools
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import NamedTuple

from relight.core.outputs import CompletionOutput, RequestOutput
from relight.front.request import Request
from relight.server.blocks import Block, BlockWriter
from relight.server.encoding import Json
from relight.server.openai.responses.calls import call_item
from relight.server.openai.responses.logprobs import TextLogprobs
from relight.server.openai.responses.tools import Origin
from relight.server.served import ServedModel
from relight.text.chat import Conversation


class ItemNames(NamedTuple):
    """What the protocol calls a block of text or of reasoning."""

    type: str
    id_prefix: str
    part: str


ITEMS = {
    "text": ItemNames("message", "msg", "output_text"),
    "reasoning": ItemNames("reasoning", "rs", "reasoning_text"),
}


class Keeping(NamedTuple):
    """How a response is stored, or that it is not."""

    new_id: Callable[[str], str]  # makes an item's id from its prefix
    save: Callable[[Json], bool]  # gets the finished reply, and tells whether it is now stored
    waits_for_disk: bool = False


class ResponsesWriter(BlockWriter):
    def __init__(
        self, conversation: Conversation, served: ServedModel, head: Json, origins: dict[str, Origin], keeping: Keeping
    ) -> None:
        super().__init__(conversation)
        self._caches_prompts = served.llm.options.enable_prefix_caching
        self._tokenizer = served.llm.prompt_tokenizer.need_tokenizer("input")
        self._head = head
        self._origins = origins
        self._keeping = keeping
        self._numbers = itertools.count()
        self._is_announced = self._has_sent_chunks = False
        self._item_ids: list[str] = []
        self._calls: dict[int, Json] = {}  # the item of each block that is a call
        self._logprobs: TextLogprobs | None = None
        self._tokens: dict[int, array[int]] = defaultdict(partial(array, "q"))  # of each block of text

    def note_prompts(self, requests: list[Request]) -> None:
        [request] = requests
        if request.params.logprobs is not None:
            self._logprobs = TextLogprobs(self._tokenizer, request, request.params.logprobs)

    def continue_from(self, sequence_number: int) -> None:
        """Number the next events from here. The earlier ones, with `response.created`, are in a journal."""
        self._numbers, self._is_announced = itertools.count(sequence_number), True

    def whole(self, outputs: list[RequestOutput]) -> Json:
        return self._saved(super().whole(outputs))

    def reply(self) -> Json:
        is_cut = self.finish_reason == "length"
        status = "completed" if self.finish_reason else "in_progress"
        return self._head | {
            "status": "incomplete" if is_cut else status,
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "error": None,
            "output": list(map(self._item, self.blocks)),
            "usage": self._usage() if self.finish_reason else None,
        }

    def chunks(self, index: int, output: RequestOutput) -> Iterator[Json]:
        yield from super().chunks(index, output)
        self._has_sent_chunks = True

    def segments(self, sample: CompletionOutput) -> Iterable[str]:
        return self._logprobs.segments(sample) if self._logprobs else super().segments(sample)

    def first_chunks(self) -> Iterator[Json]:
        if not self._is_announced:
            self._is_announced = True
            yield self._event("created", response=self.reply())
        yield self._event("in_progress", response=self.reply())

    def keep_alive(self) -> Iterator[bytes]:
        # Codex's idle timeout counts only events, and not comments.
        return self.framing.frame(self.first_chunks())

    def opened(self, block: Block) -> Iterator[Json]:
        if block.kind == "call":  # Its item depends on its arguments, so all of its events come when it is closed.
            return
        self._item_ids.append(self._keeping.new_id(ITEMS[block.kind].id_prefix))
        yield self._event("output_item.added", output_index=block.index, item=self._item(block) | {"content": []})
        yield self._event("content_part.added", **self._place(block), part=self._part(block))

    def grown(self, block: Block, text: str) -> Iterator[Json]:
        if block.kind == "call":
            return
        tokens = range(0)
        if self._logprobs and block.kind == "text":
            tokens = self._logprobs.take_tokens(text, continues=len(block.pieces) > 1)
            self._tokens[block.index].extend(tokens)
        yield self._text_event(block, "delta", tokens, delta=text)

    def closed(self, block: Block) -> Iterator[Json]:
        if block.kind == "call":
            yield from self._call_events(block)
        else:
            yield self._text_event(block, "done", self._tokens.get(block.index, ()), text=block.text)
            yield self._event("content_part.done", **self._place(block), part=self._part(block))
        yield self._event("output_item.done", output_index=block.index, item=self._item(block))

    def last_chunks(self) -> Iterator[Json]:
        # Also when it is incomplete, as its status says: the SDK gives no final response after any other event.
        yield self._event("completed", response=self._saved(self.reply()))

    def failure(self, body: Json) -> Iterator[Json]:
        # Codex shows the cause only from `response.failed`, and the SDKs raise only on `error`.
        if self._has_sent_chunks:  # The SDK takes no other event than `error` before `response.created`.
            failed = {"status": "failed", "output": [], "error": {"code": "server_error", "message": body["message"]}}
            yield self._event("failed", response=self._head | failed)
        yield body | {"type": "error", "sequence_number": next(self._numbers)}

    def _saved(self, reply: Json) -> Json:
        """Store the finished reply before the client has it, since its next request may come at once."""
        return reply | {"store": self._keeping.save(reply)}

    def _usage(self) -> Json:
        thought = "".join(block.text for block in self.blocks if block.kind == "reasoning")
        reasoning_tokens = len(self._tokenizer.encode(thought, add_special_tokens=False)) if thought else 0
        written = self.prompt_tokens - self.cached_tokens if self._caches_prompts else 0
        return {
            "input_tokens": self.prompt_tokens,
            "input_tokens_details": {"cached_tokens": self.cached_tokens, "cache_write_tokens": written},
            "output_tokens": self.output_tokens,
            "output_tokens_details": {"reasoning_tokens": min(reasoning_tokens, self.output_tokens)},
            "total_tokens": self.prompt_tokens + self.output_tokens,
        }

    def _call_events(self, block: Block) -> Iterator[Json]:
        # A model may call a tool that it does not have, and the client then tells it so.
        call = call_item(self._origins.get(block.name, Origin("function", block.name)), block.text)
        item_id = self._keeping.new_id(call.id_prefix)
        call_id = f"call_{hashlib.sha256(item_id.encode()).hexdigest()[:24]}"  # so a restart gives the same one
        item = call.fields | {"id": item_id, "call_id": call_id, "status": block.status}
        self._item_ids.append(item_id)
        self._calls[block.index] = item
        empty = {call.streamed_field: ""} if call.streamed_field else {}
        yield self._event("output_item.added", output_index=block.index, item=item | empty | {"status": "in_progress"})
        if call.streamed_field:
            place, text = {"item_id": item_id, "output_index": block.index}, item[call.streamed_field]
            name = {"name": item["name"]} if item["type"] == "function_call" else {}  # Some SDK releases require it.
            yield self._event(f"{call.event}.delta", **place, delta=text)
            yield self._event(f"{call.event}.done", **place, **name, **{call.streamed_field: text})

    def _event(self, event: str, **fields: object) -> Json:
        return {"type": f"response.{event}", "sequence_number": next(self._numbers), **fields}

    def _text_event(self, block: Block, stage: str, tokens: Iterable[int], **fields: object) -> Json:
        if block.kind == "text":
            fields["logprobs"] = map(self._logprobs.in_event, tokens) if self._logprobs else []
        return self._event(f"{ITEMS[block.kind].part}.{stage}", **self._place(block), **fields)

    def _place(self, block: Block) -> Json:
        """Make the fields by which an event names the one part of its block."""
        return {"item_id": self._item_ids[block.index], "output_index": block.index, "content_index": 0}

    def _part(self, block: Block) -> Json:
        part: Json = {"type": ITEMS[block.kind].part, "text": block.text}
        if block.kind == "text":
            part["annotations"] = []
            if self._logprobs:
                part["logprobs"] = map(self._logprobs.in_part, self._tokens[block.index][:])
        return part

    def _item(self, block: Block) -> Json:
        """Make a block's item, as far as it has come."""
        if block.kind == "call":
            return self._calls[block.index]
        item: Json = {"type": ITEMS[block.kind].type, "id": self._item_ids[block.index], "status": block.status}
        rest: Json = {"role": "assistant"} if block.kind == "text" else {"summary": []}
        return item | rest | {"content": [self._part(block)]}
