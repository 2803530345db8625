"""Writes replies that are a list of blocks (reasoning, text and tool calls), each opened, grown and closed."""

import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from relight.core.outputs import RequestOutput
from relight.server.encoding import Json
from relight.server.replies import NAMED_EVENTS
from relight.text.chat import Conversation
from relight.text.reply.parser import Kind, ReplyParser


@dataclass
class Block:
    index: int
    kind: Kind
    name: str  # of a call's function
    pieces: list[str] = field(default_factory=list)  # its text, or a call's arguments
    cut: bool = False  # whether the reply ended before it did
    id: str = field(default_factory=lambda: uuid.uuid4().hex[:24])

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockWriter(ABC):
    framing = NAMED_EVENTS

    def __init__(self, conversation: Conversation) -> None:
        self._conversation = conversation
        self._parser: ReplyParser | None = None
        self.blocks: list[Block] = []
        self.prompt_tokens = self.cached_tokens = self.output_tokens = 0
        self.finish_reason: str | None = None
        self.stop_reason: int | str | None = None

    @abstractmethod
    def reply(self) -> Json:
        """Make the whole reply, as far as it has come."""

    @abstractmethod
    def first_chunks(self) -> Iterable[Json]: ...

    @abstractmethod
    def opened(self, block: Block) -> Iterable[Json]: ...

    @abstractmethod
    def grown(self, block: Block, text: str) -> Json: ...

    @abstractmethod
    def closed(self, block: Block) -> Iterable[Json]: ...

    def whole(self, outputs: list[RequestOutput]) -> Json:
        list(self.chunks(0, outputs[0]))
        return self.reply()

    def chunks(self, index: int, output: RequestOutput) -> Iterator[Json]:
        [sample], blocks = output.outputs, self.blocks
        if self._parser is None:
            self._parser = self._conversation.parser(output.prompt)
            self.prompt_tokens, self.cached_tokens = len(output.prompt_token_ids), output.num_cached_tokens
            yield from self.first_chunks()
        self.output_tokens += len(sample.token_ids)
        self.finish_reason, self.stop_reason = sample.finish_reason, sample.stop_reason
        for kind, text in self._parser.push(sample.text, last=output.finished):
            if kind == "call" or (kind != "arguments" and (not blocks or blocks[-1].kind != kind)):
                yield from self.closed(blocks[-1]) if blocks else ()
                blocks.append(Block(len(blocks), kind, text if kind == "call" else ""))
                yield from self.opened(blocks[-1])
            if kind != "call":
                blocks[-1].pieces.append(text)
                yield self.grown(blocks[-1], text)
        if output.finished and blocks:
            by_a_string = isinstance(sample.stop_reason, str) and blocks[-1].kind == "call"
            blocks[-1].cut = sample.finish_reason == "length" or by_a_string
            yield from self.closed(blocks[-1])
