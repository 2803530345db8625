"""`POST /classify`."""

from typing import ClassVar

from fastapi import APIRouter, Response

from relight.front.request import Request
from relight.server.encoding import Json
from relight.server.pooling.body import InputBody
from relight.server.pooling.writer import PoolingWriter
from relight.server.served import Served, ServedModel, Translation

router = APIRouter()


class ClassifyBody(InputBody):
    USE: ClassVar = "classify"


@router.post("/classify")
async def classify(body: ClassifyBody, served: Served) -> Response:
    return await served.generate(body, translate)


def translate(body: ClassifyBody, served: ServedModel) -> Translation:
    return ClassifyWriter(body, served, body.pooling_params()).translation(body.prompts(served.key_digest))


class ClassifyWriter(PoolingWriter):
    PREFIX = "classify"

    def results(self) -> Json:
        return {"data": (self._item(index, request) for index, request in enumerate(self.requests))}

    def _item(self, index: int, request: Request) -> Json:
        probs = self.processor.finish(request, self.params)
        label = self.processor.pooler.labels[probs.argmax()]
        return {"index": index, "label": label, "probs": probs.tolist(), "num_classes": len(probs)}
