"""Scores pairs of texts: a cross-encoder reads each pair as one prompt, and an embedding model each text alone."""

import numpy as np

from relight.core import checks
from relight.core.errors import InvalidRequestError
from relight.core.pooling import PoolingParams, Vector
from relight.front.pooling.processor import PoolingProcessor, activate
from relight.front.pooling.prompts import PoolingPrompt, Settings
from relight.front.request import Request


def read_texts(param: str, given: object, max_count: int | None = None) -> list[str]:
    listed = [given] if isinstance(given, str) else checks.items(param, given, max_count)
    if not listed:
        raise InvalidRequestError(f"{param} must have at least one text", param)
    return [checks.text(param, text) for text in listed]


class Scoring:
    """One query against each document, or each query against the document in its place."""

    def __init__(
        self,
        processor: PoolingProcessor,
        queries: list[str],
        documents: list[str],
        settings: Settings,
        max_tokens: tuple[int, int] = (0, 0),  # of a query and of a document, unless that is 0
    ) -> None:
        if len(queries) not in (1, len(documents)):
            raise InvalidRequestError(
                f"there are {len(queries)} queries for {len(documents)} documents; give one, or one for each", "queries"
            )
        self._processor, self.num_pairs = processor, len(documents)
        self._is_cross_encoder = processor.pooler.task == "classify"
        if self._is_cross_encoder:
            pairs = zip(queries * (len(documents) // len(queries)), documents, strict=True)
            self.prompts = [PoolingPrompt(pair, settings, max_tokens) for pair in pairs]
            return
        for name, value in ("instruction", settings.instruction), ("chat_template", settings.template):
            if value:
                raise InvalidRequestError(f"{name} cannot be used with a model that embeds each text by itself", name)
        self.prompts = [PoolingPrompt((text,), settings, max_tokens[1:]) for text in documents]
        self.prompts += [PoolingPrompt((text,), settings, max_tokens[:1]) for text in queries]

    def requests_of(self, requests: list[Request], index: int) -> list[Request]:
        """Return the one or two requests, among those made of `prompts`, that a pair's score follows from."""
        if self._is_cross_encoder:
            return [requests[index]]
        return [requests[min(self.num_pairs + index, len(requests) - 1)], requests[index]]

    def score(self, requests: list[Request], index: int, params: PoolingParams) -> Vector:
        """Return a pair's score as [1]: the cross-encoder's, or the cosine of the two embeddings."""
        vectors = [self._processor.finish(request, params) for request in self.requests_of(requests, index)]
        if self._is_cross_encoder:
            return vectors[0]
        query, document = (activate(vector, "normalize") for vector in vectors)
        return np.array([np.sum(query * document)], np.float32)
