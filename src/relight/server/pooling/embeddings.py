"""`POST /v1/embeddings`."""

import base64
from typing import ClassVar, Literal

import numpy as np
from fastapi import APIRouter, Response
from pydantic import StrictInt

from relight.front.request import Request
from relight.server.encoding import Json
from relight.server.pooling.body import InputBody
from relight.server.pooling.writer import PoolingWriter
from relight.server.served import Served, ServedModel, Translation

router = APIRouter()

BYTE_ORDERS: dict[str, Literal["=", "<", ">"]] = {"native": "=", "little": "<", "big": ">"}


class EmbeddingsBody(InputBody):
    USE: ClassVar = "embed"

    dimensions: StrictInt | None = None
    encoding_format: Literal["float", "base64"] = "float"
    embed_dtype: Literal["float32", "float16"] = "float32"
    endianness: Literal["native", "little", "big"] = "native"


@router.post("/v1/embeddings")
async def embed(body: EmbeddingsBody, served: Served) -> Response:
    return await served.generate(body, translate)


def translate(body: EmbeddingsBody, served: ServedModel) -> Translation:
    return EmbeddingsWriter(body, served).translation(body.prompts(served.key_digest))


class EmbeddingsWriter(PoolingWriter):
    PREFIX = "embd"

    def __init__(self, body: EmbeddingsBody, served: ServedModel) -> None:
        super().__init__(body, served, body.pooling_params(body.dimensions))
        self._in_base64 = body.encoding_format == "base64"
        self._dtype = np.dtype(body.embed_dtype)
        if self._in_base64:
            self._dtype = self._dtype.newbyteorder(BYTE_ORDERS[body.endianness])

    def results(self) -> Json:
        return {"data": (self._item(index, request) for index, request in enumerate(self.requests))}

    def _item(self, index: int, request: Request) -> Json:
        vector = self.processor.finish(request, self.params).astype(self._dtype, copy=False)
        embedding = base64.b64encode(vector.tobytes()).decode() if self._in_base64 else vector.tolist()
        return {"index": index, "object": "embedding", "embedding": embedding}
