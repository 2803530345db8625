"""`POST /classify`."""

from functools import partial
from typing import Annotated, ClassVar

from fastapi import APIRouter, Header, Response

from relight.front.request import Request
from relight.server.encoding import Json
from relight.server.pooling.body import InputBody
from relight.server.pooling.writer import PoolingWriter
from relight.server.served import Job, Served, ServedModel, Translation

router = APIRouter()


class ClassifyBody(InputBody):
    USE: ClassVar = "classify"


@router.post("/classify")
async def classify(
    body: ClassifyBody, served: Served, x_request_id: Annotated[str | None, Header()] = None
) -> Response:
    return await served.generate(make_job(body, served, x_request_id))


def make_job(body: ClassifyBody, served: ServedModel, request_id: str | None = None) -> Job:
    return Job(body, partial(_translate, body, served, request_id))


def _translate(body: ClassifyBody, served: ServedModel, request_id: str | None) -> Translation:
    return ClassifyWriter(body, served, request_id, body.pooling_params()).translation(body.prompts(served.key_digest))


class ClassifyWriter(PoolingWriter):
    PREFIX = "classify"

    def results(self) -> Json:
        return {"data": (self._item(index, request) for index, request in enumerate(self.requests))}

    def _item(self, index: int, request: Request) -> Json:
        probs = self.processor.finish(request, self.params)
        label = self.processor.pooler.labels[probs.argmax()]
        return {"index": index, "label": label, "probs": probs.tolist(), "num_classes": len(probs)}
