"""Writes replies that are a list of blocks (reasoning, text and tool calls), each opened, grown and closed."""

import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from relight.core.outputs import CompletionOutput, RequestOutput
from relight.server.encoding import Json
from relight.server.replies import NAMED_EVENTS
from relight.text.chat import Conversation
from relight.text.reply.parser import Kind, Piece, ReplyParser


@dataclass
class Block:
    index: int
    kind: Kind
    name: str  # of a call's function
    pieces: list[str] = field(default_factory=list)  # its text, or a call's arguments
    status: Literal["in_progress", "completed", "incomplete"] = "in_progress"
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
    def grown(self, block: Block, text: str) -> Iterable[Json]: ...

    @abstractmethod
    def closed(self, block: Block) -> Iterable[Json]: ...

    def segments(self, sample: CompletionOutput) -> Iterable[str]:
        """Cut a sample's new text into the parts that the parser gets one at a time."""
        return [sample.text]

    def whole(self, outputs: list[RequestOutput]) -> Json:
        for _ in self.chunks(0, outputs[0]):
            pass
        return self.reply()

    def chunks(self, index: int, output: RequestOutput) -> Iterator[Json]:
        [sample] = output.outputs
        if self._parser is None:
            self._parser = self._conversation.parser(output.prompt)
            self.prompt_tokens, self.cached_tokens = len(output.prompt_token_ids), output.num_cached_tokens
            yield from self.first_chunks()
        self.output_tokens += len(sample.token_ids)
        self.finish_reason, self.stop_reason = sample.finish_reason, sample.stop_reason
        for kind, text in self._pieces(self._parser, sample):
            if self.open_block is None or (kind != "arguments" and kind != self.open_block.kind):
                yield from self._close()
                self.blocks.append(Block(len(self.blocks), kind, text if kind == "call" else ""))
                yield from self.opened(self.blocks[-1])
            if kind != "call":
                self.blocks[-1].pieces.append(text)
                yield from self.grown(self.blocks[-1], text)
            if kind == "arguments":  # They come whole, so the client can start the call at once.
                yield from self._close()
        if output.finished:
            yield from self._close(is_cut=sample.finish_reason == "length")

    @property
    def open_block(self) -> Block | None:
        return self.blocks[-1] if self.blocks and self.blocks[-1].status == "in_progress" else None

    def _close(self, *, is_cut: bool = False) -> Iterator[Json]:
        if block := self.open_block:
            block.status = "incomplete" if is_cut else "completed"
            yield from self.closed(block)

    def _pieces(self, parser: ReplyParser, sample: CompletionOutput) -> Iterator[Piece]:
        for segment in self.segments(sample):
            yield from parser.push(segment)
        if sample.finished():
            yield from parser.push("", last=True)
