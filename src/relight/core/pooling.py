"""What a user asks of a pooling model, and what comes back."""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Generic, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from relight.core import checks
from relight.core.outputs import RequestMetrics

Vector = NDArray[np.float32]


@dataclass(kw_only=True)
class PoolingParams:
    """How to embed, classify or score. docs/embeddings.md describes each field, and None is the model's own way."""

    dimensions: int | None = None
    use_activation: bool | None = None
    truncate_prompt_tokens: int | None = None
    task: str | None = None

    def __post_init__(self) -> None:
        if self.dimensions is not None:
            self.dimensions = checks.integer("dimensions", self.dimensions, 1)
        if self.use_activation is not None:
            checks.flag("use_activation", self.use_activation)
        if self.truncate_prompt_tokens not in (None, -1):
            self.truncate_prompt_tokens = checks.integer("truncate_prompt_tokens", self.truncate_prompt_tokens, 1)
        if self.task not in (None, "embed", "classify", "score"):
            checks.refuse("task", '"embed", "classify" or "score"', self.task)

    def clone(self) -> Self:
        """Return a checked copy."""
        return dataclasses.replace(self)


@dataclass(eq=False)
class PoolingOutput:
    """A prompt's vector. A list takes eight times the memory, so the subclasses make theirs only when it is read."""

    data: Vector

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and np.array_equal(self.data, other.data)


class EmbeddingOutput(PoolingOutput):
    @functools.cached_property
    def embedding(self) -> list[float]:
        values: list[float] = self.data.tolist()
        return values

    @property
    def hidden_size(self) -> int:
        return len(self.data)


class ClassificationOutput(PoolingOutput):
    @functools.cached_property
    def probs(self) -> list[float]:
        values: list[float] = self.data.tolist()
        return values

    @property
    def num_classes(self) -> int:
        return len(self.data)


class ScoringOutput(PoolingOutput):
    @property
    def score(self) -> float:
        return float(self.data[0])


Output = TypeVar("Output", bound=PoolingOutput)


@dataclass
class PoolingRequestOutput(Generic[Output]):
    """The result for one prompt, or for one pair of texts."""

    request_id: str
    outputs: Output
    prompt_token_ids: list[int]
    num_cached_tokens: int
    metrics: RequestMetrics
    finished: bool = True


class EmbeddingRequestOutput(PoolingRequestOutput[EmbeddingOutput]):
    """The result of `LLM.embed` for one prompt."""


class ClassificationRequestOutput(PoolingRequestOutput[ClassificationOutput]):
    """The result of `LLM.classify` for one prompt."""


class ScoringRequestOutput(PoolingRequestOutput[ScoringOutput]):
    """The result of `LLM.score` for one pair of texts."""
