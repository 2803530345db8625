"""The front of one model: it starts the engines, answers questions about them, and closes them."""

import contextlib
import functools
import logging
import os
import sys
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Self

from msgspec.structs import replace

from relight.core.checkpoint import weight_folders
from relight.core.collector import full_collections_deferred
from relight.core.errors import EngineUnavailableError, StartupError
from relight.core.messages import Ready
from relight.core.model import ModelSpec, check_dtype, length_limit
from relight.core.options import MTP, EngineOptions
from relight.core.quantization import choose_quantization
from relight.core.shard import check_split
from relight.front.adapters.base_model import find_base_model
from relight.front.adapters.registry import Adapters, LoadedAdapter
from relight.front.checkpoint import hub
from relight.front.checkpoint.config import describe_served
from relight.front.checkpoint.default_head import (
    cost_of_default_head,
    leaves_drafter_open,
    with_default_head,
    without_default_head,
)
from relight.front.checkpoint.draft import Draft
from relight.front.checkpoint.generation import read_generation_config
from relight.front.checkpoint.heads import with_draft
from relight.front.checkpoint.mtp import asks_for_mtp, with_mtp
from relight.front.checkpoint.pictures import PictureProcessor
from relight.front.checkpoint.pooling import describe_pooling, pooling_notices, with_tokenizer
from relight.front.checkpoint.weights import pin_weights
from relight.front.dispatch.dispatcher import Dispatcher
from relight.front.dispatch.stats import Outcome, Snapshot
from relight.front.dispatch.stats_log import StatsLog
from relight.front.inputs.pictures.expansion import Vision
from relight.front.inputs.pictures.loader import PictureLoader
from relight.front.inputs.processor import InputProcessor
from relight.front.inputs.tokenization import PromptTokenizer
from relight.front.journal.identity import Identity, describe
from relight.front.outputs.processor import OutputProcessor
from relight.front.pooling.processor import PoolingProcessor, Use, require_use
from relight.front.supervise.replicas import Replicas
from relight.text.chat import find_end_ids, read_template
from relight.text.grammar.checker import Checker
from relight.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


class Front:
    def __init__(self, options: EngineOptions, notices: Sequence[str] = ()) -> None:
        """Load the model. `notices` are logged with the front's own, once the start has succeeded."""
        began = time.monotonic()
        _show_logs(stats=options.disable_log_stats is False, requests=options.enable_log_requests)
        # The variables are copied now, because the caller may change CUDA_VISIBLE_DEVICES later, for a second model.
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(os.path.abspath(path) for path in sys.path if path)}
        self._children = contextlib.ExitStack()
        self._owner_pid = os.getpid()
        self._finalizer = weakref.finalize(self, _close, self._children, self._owner_pid)
        try:
            notices = [*notices, *self._start_with_or_without_head(options, environment)]
        except BaseException:
            self.close()
            raise
        info = self.engine_info
        for notice in *notices, *info.notices, *cost_of_default_head(options, self.spec, info):
            logger.warning("%s", notice)
        logger.info(
            "loaded %s in %.1f s: %s on %s, %s%s, sequences of up to %d%s%s",
            *(options.model, time.monotonic() - began, info.types, _devices(self.options, info), _cache(info)),
            *(_replicated(self.options), info.max_model_len, _drafting(self.options), _pooling(self.spec)),
        )

    def _start_with_or_without_head(self, options: EngineOptions, environment: dict[str, str]) -> list[str]:
        """Start, and if that fails with a head that nobody asked for, start again without it."""
        try:
            return self._start(options, environment)
        except StartupError as error:
            if not (leaves_drafter_open(options) and self.options.max_drafts):
                raise
            options, warning = without_default_head(options, error)
        logger.warning("%s", warning)  # now, since the second start may take minutes, or fail for another reason
        self._children.close()
        return self._start(options, environment)

    @full_collections_deferred()  # Importing torch and transformers would cause five.
    def _start(self, options: EngineOptions, environment: dict[str, str]) -> list[str]:
        """Read the checkpoint and start the engines. Return the notices for the user."""
        self.options = options
        tracer = self._start_tracer()
        log = StatsLog() if options.disable_log_stats is False else None
        roles = [replica.role for replica in options.replicas]
        self._dispatcher = Dispatcher(log, roles, by_prefix=options.data_parallel_routing == "prefix")
        self._replicas = Replicas(options, self._dispatcher, environment)
        self._children.callback(self._replicas.close)
        chat_template = options.chat_template and read_template(options.chat_template)
        picture_loader = self._picture_loader = PictureLoader(options)
        self._children.callback(picture_loader.close)
        base = find_base_model(options)
        options, folder = base.options, base.folder
        spec = self.spec = describe_pooling(folder, options) or describe_served(folder, options)
        self._config_file = hub.read_json(folder / "config.json")
        self.generation_config = read_generation_config(
            spec, options.generation_config, options.override_generation_config
        )
        length_limit(spec, options.max_model_len)  # refuse now rather than after a long download
        check_dtype(spec, options.dtype)
        choose_quantization(spec.quantization, options)
        for role, own in options.replicas:
            prefix = f"{role}_" if options.is_split else ""
            check_split(spec, own.tensor_parallel_size, own.pipeline_parallel_size, prefix)

        self.tokenizer: Tokenizer | None = None
        eos_ids = self.generation_config.eos_ids
        if not options.skip_tokenizer_init:
            self.tokenizer = Tokenizer(hub.tokenizer_folder(options, folder), options.trust_remote_code)
            eos_ids |= find_end_ids(self.tokenizer)
        self.adapters = Adapters(options, spec, self.tokenizer)
        self._children.callback(self.adapters.close)
        options = self.adapters.start(base.adapter)
        spec = with_tokenizer(spec, self.tokenizer)
        draft = None
        if options.for_draft():
            draft = Draft(options, spec, self.tokenizer)
        elif asks_for_mtp(options):
            with_mtp(options, spec)  # refuse now what the index and the config can tell
        eos_ids = frozenset(token for token in eos_ids if token < spec.vocab_size)
        vocabulary = self.tokenizer.vocabulary(spec.vocab_size, eos_ids) if self.tokenizer and not spec.pooler else None
        checker = None
        if vocabulary:
            checker = Checker(vocabulary, environment)
            self._children.callback(checker.close)

        if options.load_format != "dummy":
            if draft:
                draft.fetch_weights()
            for below in weight_folders(spec):
                hub.fetch_weights(options, folder, below)
        if draft:
            options, spec = with_draft(options, spec, draft.spec)
        elif asks_for_mtp(options):
            options, spec = with_mtp(options, spec)
        options, spec, notices = with_default_head(options, spec)
        if options.load_format != "dummy":
            spec = pin_weights(spec, options, self._children)
        spec = _check_image_tokens(spec, self.tokenizer)
        self.options, self.spec = options, spec
        vision = None
        if spec.vision and self.tokenizer:
            vision = Vision(spec.vision, picture_loader, PictureProcessor(spec).process, self.tokenizer)
        self.engine_info = self._replicas.start(options, spec, vocabulary)
        self.prompt_tokenizer = PromptTokenizer(
            self.tokenizer, chat_template, spec.vocab_size, self.engine_info.max_model_len, vision, spec.why_no_vision
        )
        self._inputs = InputProcessor(options, self.prompt_tokenizer, checker, eos_ids)
        self._pooling = None
        if spec.pooler:
            self._pooling = PoolingProcessor(options, spec, spec.pooler, self.prompt_tokenizer, self._inputs.salt_for)
        self._outputs = OutputProcessor(self._dispatcher, self.tokenizer, spec.vocab_size, tracer)
        self._outputs.start()
        unused = [] if vision else options.image_options
        return [
            *base.options.without_effect(),
            *base.notices,
            *pooling_notices(spec, base.options),
            *_fallback_notices(spec, options),
            *(draft.notices if draft else notices),
            *(f"{name} has no effect, since this model takes no images: {spec.why_no_vision}" for name in unused),
        ]

    def _start_tracer(self) -> Callable[[Outcome], None] | None:
        """Return what traces a finished request, if traces are asked for."""
        if not self.options.otlp_traces_endpoint:
            return None
        try:
            from relight.front.outputs.tracing import RequestTracer

            tracer = RequestTracer(self.options.otlp_traces_endpoint, self.options.model)
        except ModuleNotFoundError as error:
            raise StartupError(
                f"otlp_traces_endpoint needs {error.name}; install Relight with its extra: pip install '.[otel]'"
            ) from None
        self._children.callback(tracer.close)
        return tracer.trace

    def _require_owner(self) -> None:
        """Refuse a call from a forked child. It has none of the threads that serve requests, so it would hang."""
        if os.getpid() != self._owner_pid:
            raise EngineUnavailableError(
                f"this {type(self).__name__} belongs to process {self._owner_pid}, and a forked child cannot use it; "
                "call it from that process, whose threads may share it, or make another in the child"
            )

    @functools.cached_property
    def identity(self) -> Identity:
        """What a journal must agree with. The first use reads the whole vocabulary."""
        parts = self._config_file, self.spec, self.engine_info, self.prompt_tokenizer, self.generation_config
        return describe(self.options, *parts)

    def chat_template_for(self, lora: LoadedAdapter | None, *, has_tools: bool = False) -> str | None:
        """Return the template that replaces the tokenizer's: the option's, or else the adapter's own."""
        stored = self.tokenizer.hf.chat_template if self.tokenizer else None
        if self.prompt_tokenizer.chat_template or not lora or lora.chat.templates in (stored, {"default": stored}):
            return self.prompt_tokenizer.chat_template
        return lora.chat.template(has_tools=has_tools)

    def pooling_processor(self, use: Use) -> PoolingProcessor:
        """Return what makes the requests for this use of a pooling model, or refuse the use."""
        self._require_owner()
        require_use(self.spec, use)
        assert self._pooling
        return self._pooling

    def status(self) -> dict[str, Any]:
        self._require_owner()
        return self._replicas.status()

    def stats(self) -> tuple[Snapshot, dict[str, Any]]:
        """Return the statistics and the status, without waiting for the engine."""
        self._require_owner()
        stats, pictures = self._dispatcher.stats(), self._picture_loader
        stats.counts.update(mm_cache_queries=pictures.num_lookups, mm_cache_hits=pictures.num_hits)
        return stats, self._replicas.status(patience=0)

    def adapters_in_use(self) -> tuple[set[str], set[str]]:
        """Name the adapters of running requests, and of waiting ones."""
        return self._dispatcher.adapters_in_use()

    def forget_prefixes(self) -> None:
        """Keep later requests from reusing anything that earlier ones computed, and free what is idle.

        The first is done by a new salt in every key, so it holds in each tier and for each engine, present or future.
        """
        self._inputs.forget_prefixes()
        self._picture_loader.forget()
        self._dispatcher.forget_prefixes()

    def close(self) -> None:
        """End the engine and free its memory. This also happens when the object is collected, or the program ends."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _check_image_tokens(spec: ModelSpec, tokenizer: Tokenizer | None) -> ModelSpec:
    """Leave the tower out if no prompt could have an image, so that it takes no memory from the cache."""
    if spec.vision is None:
        return spec
    if tokenizer is None:
        why = "images need a tokenizer, and skip_tokenizer_init loaded none"
    elif not {spec.vision.placeholder, spec.vision.image_token} <= set(tokenizer.added_ids.values()):
        why = "its tokenizer has no tokens for images"
    else:
        return spec
    return replace(spec, vision=None, why_no_vision=why)


def _fallback_notices(spec: ModelSpec, options: EngineOptions) -> list[str]:
    """Name the models that run through transformers without the user's having asked for that."""
    chosen = [spec.draft] if options.model_impl == "transformers" else [spec, spec.draft]
    return [
        f"Relight has no model code of its own for {each.architecture}, so it runs through transformers "
        f"{each.fallback.transformers_version}, which is slower, and uses one GPU for each replica"
        for each in chosen
        if each and each.fallback
    ]


def _devices(options: EngineOptions, info: Ready) -> str:
    ranks = options.total_ranks if options.is_split else options.num_ranks
    return f"{info.device_name} for each of {ranks} ranks" if ranks > 1 else info.device_name


def _cache(info: Ready) -> str:
    return f"a KV cache of {info.cache_tokens} tokens" if info.cache_tokens else "no KV cache"


def _pooling(spec: ModelSpec) -> str:
    if not (pooler := spec.pooler):
        return ""
    result = f"embeddings of {pooler.dimensions or pooler.size}" if pooler.task == "embed" else f"{pooler.size} labels"
    return f", {' and '.join(pooler.modes)} pooling to {result}"


def _replicated(options: EngineOptions) -> str:
    if options.is_split:
        return f" over {options.prefill_instances or 1} prefill and {options.decode_instances or 1} decode instances"
    return f" over {options.data_parallel_size} replicas" if options.data_parallel_size > 1 else ""


def _drafting(options: EngineOptions) -> str:
    if not options.max_drafts:
        return ""
    drafter = "its MTP head" if options.speculative_model == MTP else options.speculative_model
    return f", drafts of up to {options.max_drafts} tokens by {drafter}"


def _show_logs(**wanted: bool) -> None:
    """Show each log that was asked for, even in a program that has not set up logging."""
    for name in filter(wanted.get, wanted):
        log = logging.getLogger(f"relight.{name}")
        log.setLevel(logging.INFO)
        if not log.hasHandlers():
            log.addHandler(logging.StreamHandler())


def _close(children: contextlib.ExitStack, owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # a forked copy of the caller must not end the caller's engine
        children.close()
