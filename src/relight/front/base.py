"""What `LLM` and `AsyncLLM` share: starting an engine, asking about it, and closing it."""

import logging
import os
import time
import weakref
from typing import TYPE_CHECKING, Any, Self

from relight.core.errors import RelightError
from relight.core.model import length_limit
from relight.core.options import EngineOptions, declared_options
from relight.core.params import DEFAULT_MAX_TOKENS, SamplingParams
from relight.front import hub
from relight.front.config import describe_model, read_generation_config
from relight.front.dispatcher import Dispatcher
from relight.front.door import Door
from relight.front.supervisor import Supervisor
from relight.text.chat import read_template
from relight.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

logger = logging.getLogger(__name__)


class Front:
    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        """Load `model`, a hub id or a folder. Every engine flag is a keyword; None stands for its default."""
        began = time.monotonic()
        if unknown := options.keys() - {option.name for option in declared_options(EngineOptions)}:
            raise TypeError(f"{type(self).__name__} has no option {', '.join(map(repr, sorted(unknown)))}")
        given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
        self.options = EngineOptions(os.fspath(model), **given)
        self._dispatcher = Dispatcher()
        self._supervisor = Supervisor(self.options, self._dispatcher)
        self._finalizer = weakref.finalize(self, _close, self._supervisor, os.getpid())
        try:
            self._start()
        except BaseException:
            self.close()
            raise
        info = self.engine_info
        for notice in info.notices:
            logger.warning("%s", notice)
        logger.info(
            "loaded %s in %.1f s: %s on %s, a KV cache of %d tokens, sequences of up to %d",
            *(model, time.monotonic() - began, info.dtype, info.device_name, info.cache_tokens, info.max_model_len),
        )

    def _start(self) -> None:
        options = self.options
        chat_template = options.chat_template and read_template(options.chat_template)
        folder = hub.model_folder(options)
        self.spec = describe_model(folder, options.trust_remote_code)
        self.generation_config = read_generation_config(self.spec)
        length_limit(self.spec, options.max_model_len)  # refuse now rather than after a long download
        if options.load_format != "dummy":
            hub.fetch_weights(options, folder)
        started = self._supervisor.start(self.spec)

        self.tokenizer: Tokenizer | None = None
        eos_ids = self.generation_config.eos_ids
        if not options.skip_tokenizer_init:
            self.tokenizer = Tokenizer(hub.tokenizer_folder(options, folder), options.trust_remote_code)
            if isinstance(eos := self.tokenizer.hf.eos_token_id, int):
                eos_ids |= {eos}
        self.engine_info = started.result()
        self._door = Door(
            options,
            self.tokenizer,
            chat_template=chat_template,
            vocab_size=self.spec.vocab_size,
            max_model_len=self.engine_info.max_model_len,
            eos_ids=eos_ids,
        )

    def get_tokenizer(self) -> "PreTrainedTokenizerBase":
        if self.tokenizer is None:
            raise RelightError("there is no tokenizer, because skip_tokenizer_init is set")
        return self.tokenizer.hf

    def get_default_sampling_params(self) -> SamplingParams:
        """The model's `generation_config.json` as parameters. A request that gives none gets these."""
        config = self.generation_config
        return SamplingParams(**config.sampling, max_tokens=config.max_tokens or DEFAULT_MAX_TOKENS)

    def status(self) -> dict[str, Any]:
        requests = self._dispatcher.status()  # first, since it may wait a moment
        return self._supervisor.status() | requests

    def close(self) -> None:
        """End the engine and free its memory. This also happens when the object is collected, or the program ends."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _close(supervisor: Supervisor, owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # a forked copy of the caller must not end the caller's engine
        supervisor.close()
