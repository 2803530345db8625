"""`POST /score`, which scores pairs of texts, and `POST /rerank`, which sorts documents by their scores."""

from typing import Any, ClassVar

from fastapi import APIRouter, Response
from pydantic import NonNegativeInt

from relight.core import checks
from relight.core.errors import InvalidRequestError
from relight.front.pooling.scoring import Scoring, read_texts
from relight.server.encoding import Json
from relight.server.field_rules import Refused
from relight.server.pooling.body import MAX_INPUTS, PoolingBody
from relight.server.pooling.writer import PoolingWriter
from relight.server.served import Served, ServedModel, Translation

router = APIRouter()

Texts = str | list[Any]
# vLLM's releases have had all of these names for the two sides.
QUERY_NAMES, DOCUMENT_NAMES = ("queries", "text_1", "data_1"), ("documents", "text_2", "data_2", "items")


class PairsBody(PoolingBody):
    USE: ClassVar = "score"

    instruction: str | None = None
    max_tokens_per_query: NonNegativeInt = 0
    max_tokens_per_doc: NonNegativeInt = 0

    def texts(self) -> tuple[list[str], list[str]]:
        """Return the queries and the documents."""
        raise NotImplementedError


class ScoreBody(PairsBody):
    queries: Texts | None = None
    documents: Texts | None = None
    text_1: Texts | None = None
    text_2: Texts | None = None
    data_1: Texts | None = None
    data_2: Texts | None = None
    items: Texts | None = None

    def names(self) -> dict[str, str]:
        own = {"queries": self._given(QUERY_NAMES), "input": self._given(DOCUMENT_NAMES)}
        return {name: given[0] for name, given in own.items() if given and given[0] != name}

    def texts(self) -> tuple[list[str], list[str]]:
        return self._side(QUERY_NAMES), self._side(DOCUMENT_NAMES)

    def _given(self, names: tuple[str, ...]) -> list[str]:
        return [name for name in names if name in self.model_fields_set]

    def _side(self, names: tuple[str, ...]) -> list[str]:
        given = self._given(names)
        if len(given) != 1:
            raise InvalidRequestError(f"give exactly one of {', '.join(names)}", given[-1] if given else None)
        return read_texts(given[0], getattr(self, given[0]), MAX_INPUTS)


class RerankBody(PairsBody):
    """The form of Jina and of vLLM, and both versions of Cohere's."""

    RULES: ClassVar = PairsBody.RULES | {
        "rank_fields": Refused("only a document's text is read", (["text"], [])),
        "max_chunks_per_doc": Refused("a long document is cut, and not divided", (1,)),
        "relevant_spans": Refused("the model scores whole documents", ({"mode": "disabled"},)),
    }

    query: str
    documents: Texts
    top_n: NonNegativeInt = 0
    return_documents: bool = True

    def names(self) -> dict[str, str]:
        return {"input": "documents"}

    def texts(self) -> tuple[list[str], list[str]]:
        given = self.documents
        if isinstance(given, list):
            given = [each.get("text", each) if isinstance(each, dict) else each for each in given]
        return read_texts("query", self.query), read_texts("documents", given, MAX_INPUTS)


@router.post("/score")
@router.post("/v1/score")
async def score(body: ScoreBody, served: Served) -> Response:
    return await served.generate(body, translate)


@router.post("/rerank")
@router.post("/v1/rerank")
@router.post("/v2/rerank")
async def rerank(body: RerankBody, served: Served) -> Response:
    return await served.generate(body, translate)


def translate(body: PairsBody, served: ServedModel) -> Translation:
    writer = RerankWriter(body, served) if isinstance(body, RerankBody) else ScoreWriter(body, served)
    return writer.translation(writer.scoring.prompts)


class ScoreWriter(PoolingWriter):
    PREFIX = "score"

    def __init__(self, body: PairsBody, served: ServedModel) -> None:
        super().__init__(body, served, body.pooling_params())
        instruction = None if body.instruction is None else checks.text("instruction", body.instruction)
        settings = body.settings(served.key_digest)._replace(instruction=instruction)
        queries, self.documents = body.texts()
        max_tokens = body.max_tokens_per_query, body.max_tokens_per_doc
        self.scoring = Scoring(self.processor, queries, self.documents, settings, max_tokens)

    def scores(self) -> list[float]:
        return [self.scoring.score(self.requests, index, self.params).item() for index in range(len(self.documents))]

    def results(self) -> Json:
        return {"data": ({"index": index, "object": "score", "score": x} for index, x in enumerate(self.scores()))}


class RerankWriter(ScoreWriter):
    PREFIX = "rerank"

    def __init__(self, body: RerankBody, served: ServedModel) -> None:
        super().__init__(body, served)
        self._top_n, self._returns_documents = body.top_n or None, body.return_documents

    def results(self) -> Json:
        ranked = sorted(enumerate(self.scores()), key=lambda pair: -pair[1])  # equal scores keep their order
        return {"results": (self._item(index, score) for index, score in ranked[: self._top_n])}

    def _item(self, index: int, score: float) -> Json:
        item: Json = {"index": index, "relevance_score": score}
        return item | {"document": {"text": self.documents[index]}} if self._returns_documents else item
