"""What `LLM`, `LLMEngine` and `AsyncLLM` share beyond the front: vLLM's keywords and accessors."""

import os
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Self

from relight.core.errors import RelightError
from relight.core.params import DEFAULT_MAX_TOKENS, SamplingParams
from relight.dropin.log_level import apply_log_level
from relight.dropin.options import refuse_unknown, resolve
from relight.front.base import Front

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class PublicFront(Front):
    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        """Load `model`, a hub id or a folder. Every engine flag is a keyword; None stands for its default."""
        refuse_unknown(type(self).__name__, options)
        resolved = resolve(os.fspath(model), options)
        super().__init__(apply_log_level(resolved.options), resolved.notices)

    @classmethod
    def from_engine_args(cls, engine_args: object) -> Self:
        """Load a model from an `EngineArgs`, or from anything else whose attributes are a model and options."""
        return cls(**vars(engine_args))

    @property
    def model_config(self) -> SimpleNamespace:
        """The fields of vLLM's `model_config` that scripts read."""
        info = self.engine_info
        return SimpleNamespace(model=self.options.model, max_model_len=info.max_model_len, dtype=info.dtype)

    def get_tokenizer(self) -> "PreTrainedTokenizerBase":
        if self.tokenizer is None:
            raise RelightError("there is no tokenizer, because skip_tokenizer_init is set")
        return self.tokenizer.hf

    def get_default_sampling_params(self) -> SamplingParams:
        """Return the model's `generation_config.json` as parameters. A request that gives none gets these."""
        config = self.generation_config
        return SamplingParams(**config.sampling, max_tokens=config.max_tokens or DEFAULT_MAX_TOKENS)

    def shutdown(self) -> None:
        """End the engine, as `close` does."""
        self.close()
