"""`POST /tokenize`, `POST /detokenize` and `GET /tokenizer_info`. All of them work in threads."""

import asyncio
from functools import partial
from typing import Any

from fastapi import APIRouter, HTTPException, Response
from pydantic import StrictInt

from relight.core import checks
from relight.core.errors import InvalidRequestError
from relight.server.body import Items, JsonObject
from relight.server.encoding import Json, json_response
from relight.server.openai.chat_body import ConversationBody
from relight.server.served import Served, ServedModel

router = APIRouter()

MAX_DETOKENIZED = 2**18  # tokens, unless the context is longer; no other thread runs while they are decoded


class TokenizeBody(ConversationBody):
    model: str = ""
    prompt: str | None = None
    messages: list[Any] = []  # noqa: RUF012
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class DetokenizeBody(JsonObject):
    model: str = ""
    tokens: Items[StrictInt]


@router.post("/tokenize")
async def tokenize(body: TokenizeBody, served: Served) -> Response:
    served.name_for(body.model)
    if (body.prompt is None) == (not body.messages):
        raise InvalidRequestError("give either prompt or messages", "prompt")
    ids = await served.tokenize(partial(_prompt, body, served))
    return await asyncio.to_thread(_tokens_reply, ids, body.return_token_strs, served)


def _prompt(body: TokenizeBody, served: ServedModel) -> Json:
    given = (
        body.chat_request().conversation(served, body.model).as_prompt() if body.messages else {"prompt": body.prompt}
    )
    return {**given, "add_special_tokens": body.add_special_tokens}


def _tokens_reply(ids: list[int], with_names: bool, served: ServedModel) -> Response:
    prompt_tokenizer = served.llm.prompt_tokenizer
    names = prompt_tokenizer.need_tokenizer("prompt").hf.convert_ids_to_tokens(ids) if with_names else None
    return json_response(
        {"count": len(ids), "max_model_len": prompt_tokenizer.max_len, "tokens": ids, "token_strs": names}
    )


@router.post("/detokenize")
def detokenize(body: DetokenizeBody, served: Served) -> Response:
    served.name_for(body.model)
    max_tokens = max(MAX_DETOKENIZED, served.llm.engine_info.max_model_len)
    ids = checks.token_ids("tokens", body.tokens, served.llm.spec.vocab_size, max_tokens)
    return json_response({"prompt": served.llm.prompt_tokenizer.need_tokenizer("tokens").decode(ids)})


@router.get("/tokenizer_info")
def tokenizer_info(served: Served) -> Response:
    if not served.options.enable_tokenizer_info_endpoint:
        raise HTTPException(404, "this route needs --enable-tokenizer-info-endpoint")
    prompt_tokenizer = served.llm.prompt_tokenizer
    hf = prompt_tokenizer.need_tokenizer("tokenizer_info").hf
    info = {f"{role}_token": getattr(hf, f"{role}_token") for role in ("bos", "eos", "pad", "unk")}
    template = prompt_tokenizer.chat_template or hf.chat_template
    return json_response(info | {"tokenizer_class": type(hf).__name__, "chat_template": template})
