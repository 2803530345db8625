"""`POST /v1/chat/completions`."""

import dataclasses
import uuid
from collections.abc import Iterator

from fastapi import APIRouter, Response

from relight.core.outputs import CompletionOutput, Logprob, RequestOutput
from relight.server.encoding import Json
from relight.server.inputs import GenerationInputs
from relight.server.openai.chat_body import ChatBody
from relight.server.openai.chat_tools import NamedCustom, NamedFunction
from relight.server.openai.custom_tools import unwrap_input
from relight.server.openai.envelope import Envelope
from relight.server.openai.token_logprobs import describe_token
from relight.server.served import Served, ServedModel, Translation
from relight.text.chat import Conversation
from relight.text.reply.parser import ReplyParser

router = APIRouter()


@router.post("/v1/chat/completions")
async def chat(body: ChatBody, served: Served) -> Response:
    return await served.generate(body, translate)


def translate(body: ChatBody, served: ServedModel) -> Translation:
    config, conversation = served.llm.generation_config, body.chat_request().conversation(served, body.model)
    writer = ChatWriter(body, served, conversation)
    params = body.sampling_params(
        config.sampling,
        max_tokens=body.output_limit() or config.max_tokens,
        logprobs=body.num_top_logprobs(served.llm.options.max_logprobs),
    )
    prompt = conversation.as_prompt(**body.prompt_settings())
    return Translation(writer.id, GenerationInputs([prompt], params), writer)


class ChatWriter(Envelope):
    PREFIX, KINDS = "chatcmpl", ("chat.completion", "chat.completion.chunk")

    def __init__(self, body: ChatBody, served: ServedModel, conversation: Conversation) -> None:
        super().__init__(body, served)
        self._chat = body
        self._custom_names = {tool.custom.name for tool in body.tools if tool.type == "custom"}
        self._role = served.options.response_role
        self._tokenizer = served.llm.prompt_tokenizer.need_tokenizer("messages")
        self._conversation = conversation
        self._parsers: dict[int, ReplyParser] = {}

    def whole(self, outputs: list[RequestOutput]) -> Json:
        [output], choices = outputs, []
        self.count(0, output)
        for sample in output.outputs:
            parts = self._delta(output, sample)
            if "tool_calls" in parts:
                parts["tool_calls"] = list(map(self._whole_call, parts["tool_calls"]))
            blank = {"role": self._role, "content": None if "tool_calls" in parts else "", "reasoning": None}
            choices.append(self._choice(sample) | {"message": blank | parts})
        return self.wrap(iter(choices)) | self.about_prompt(output)

    def chunks(self, index: int, output: RequestOutput) -> Iterator[Json]:
        if not self._parsers:  # clients need every choice to begin, in order, and to get its role just once
            self.count(index, dataclasses.replace(output, outputs=[]))  # These chunks hold no generated token.
            for number in range(self._chat.n):
                opening = {"delta": {"role": self._role, "content": ""}, "logprobs": None, "finish_reason": None}
                about_prompt = {} if number else self.about_prompt(output)
                yield self.chunk(index, number, {"index": number} | opening) | about_prompt
        self.count(index, output)
        for sample in output.outputs:
            delta = self._delta(output, sample) or {"content": ""}
            yield self.chunk(index, sample.index, self._choice(sample) | {"delta": delta})

    def _delta(self, output: RequestOutput, sample: CompletionOutput) -> Json:
        """Find what the sample's text adds to its message. A call comes whole, in one delta."""
        if not (parser := self._parsers.get(sample.index)):
            parser = self._parsers[sample.index] = self._conversation.parser(output.prompt)
        delta: Json = {}
        number = parser.num_calls - 1
        for kind, text in parser.push(sample.text, last=sample.finished()):
            if kind == "call":
                number += 1
                head = {"index": number, "id": f"call_{uuid.uuid4().hex[:24]}", "type": "function"}
                delta.setdefault("tool_calls", []).append(head | {"function": {"name": text}})
            elif kind == "arguments":
                delta["tool_calls"][-1]["function"]["arguments"] = text
            elif kind == "text":
                delta["content"] = delta.get("content", "") + text
            elif self._chat.include_reasoning:
                for name in "reasoning", "reasoning_content":
                    delta[name] = delta.get(name, "") + text
        return delta

    def _whole_call(self, call: Json) -> Json:
        """Word a call for a plain reply. Only that has a form for a custom tool's call; a chunk has none."""
        function = call["function"]
        if function["name"] not in self._custom_names:
            return {"id": call["id"], "type": "function", "function": function}
        custom = {"name": function["name"], "input": unwrap_input(function["arguments"])}
        return {"id": call["id"], "type": "custom", "custom": custom}

    def _choice(self, sample: CompletionOutput) -> Json:
        choice = self.choice(sample.index, sample)
        if sample.logprobs is not None:
            choice["logprobs"] = {"content": map(self._position, sample.logprobs)}
        by_itself = sample.finish_reason == "stop" and not isinstance(sample.stop_reason, str)
        is_named = isinstance(self._chat.tool_choice, NamedFunction | NamedCustom)
        if by_itself and self._parsers[sample.index].num_calls and not is_named:
            choice["finish_reason"] = "tool_calls"
        return choice

    def _position(self, entries: dict[int, Logprob]) -> Json:
        return describe_token(entries, self._chat.top_logprobs, self._tokenizer, self.token_name)
