"""The engine's options. Each is a flag, and a keyword of `LLM`."""

import dataclasses
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, get_args

from relight.core import checks
from relight.core.declared import check_options, option
from relight.core.errors import InvalidRequestError, StartupError
from relight.core.handover import Role
from relight.core.lora import LoRALimits, LoRARequest, parse_lora_modules

INVALID_NAME_CHARS = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]")  # control characters, and invalid UTF-8
DEFAULT_GPU_MEMORY_UTILIZATION = 0.9
DEFAULT_DRAFTS, DEFAULT_MTP_DRAFTS, MAX_DRAFTS = 4, 3, 15
MTP = "mtp"  # as a `speculative_model`: the head in the model's own checkpoint
NGRAM, MAX_NGRAM_LENGTH = "ngram", 64
MAX_RANKS = 256  # in all replicas
NGRAM_OPTIONS = "ngram_prompt_lookup_max", "ngram_prompt_lookup_min"
DRAFT_MODEL_OPTIONS = "speculative_model_quantization", "speculative_model_revision"
DRAFTER_OPTIONS = "num_speculative_tokens", "speculative_max_model_len", "speculative_disable_by_batch_size"
DEFAULT_MAX_IMAGES, DEFAULT_MAX_IMAGE_PIXELS, DEFAULT_IMAGE_CACHE_GB = 999, 2**26, 4
IMAGE_OPTIONS = (
    "mm_processor_kwargs",
    "mm_processor_cache_gb",
    "max_image_pixels",
    "allowed_media_domains",
    "allowed_local_media_path",
)
DEFAULT_MAX_LORAS, DEFAULT_LORA_RANK, MAX_LORA_RANK, DEFAULT_CPU_LORAS = 4, 16, 512, 64
LORA_SIZES = "max_loras", "max_lora_rank", "max_cpu_loras"
STAGES: tuple[Role, ...] = "prefill", "decode"
STAGE_SIZES = "tensor_parallel_size", "pipeline_parallel_size", "max_num_seqs", "max_num_batched_tokens"
SPLIT_OPTIONS = [f"{stage}_{name}" for stage in STAGES for name in ("instances", *STAGE_SIZES)]
Method = Literal[
    "fp8",
    "gptq",
    "gptq_marlin",
    "awq",
    "awq_marlin",
    "compressed-tensors",
    "fbgemm_fp8",
    "modelopt",
    "modelopt_fp4",
    "modelopt_mixed",
    "mxfp4",
    "gpt_oss_mxfp4",
]
ModelImpl = Literal["auto", "relight", "transformers"]
LogLevel = Literal["DEBUG", "INFO", "WARNING", "ERROR", "CRITICAL"]
LOG_LEVELS = get_args(LogLevel)


class Replica(NamedTuple):
    """The role of one replica, and the options that its engine starts with."""

    role: Role
    options: "EngineOptions"


@dataclass(frozen=True)
class EngineOptions:
    model: str
    tokenizer: str | None = option(None, "Hub id or folder of the tokenizer. Default: the model's.")
    revision: str | None = option(None, "Branch, tag or commit of the model on the hub.")
    tokenizer_revision: str | None = option(
        None, "Branch, tag or commit of the tokenizer on the hub. Default: the model's."
    )
    download_dir: str | None = option(None, "Where downloads are kept. Default: the Hugging Face cache.")
    hf_token: str | None = option(None, "Token for gated models. Default: `HF_TOKEN`, or the saved login.")
    trust_remote_code: bool = option(
        False, "Let the checkpoint's own code run: its tokenizer's, and its model's if transformers has none for it."
    )
    model_impl: ModelImpl = option(
        "auto",
        "Whose code runs the model. `auto` takes Relight's if it has a file for the architecture, and otherwise "
        "transformers'.",
    )
    runner: Literal["auto", "generate", "pooling"] = option(
        "auto", "Whether the model generates text, or pools each prompt into a vector. `auto` goes by the checkpoint."
    )
    convert: Literal["auto", "none", "embed", "classify"] = option(
        "auto", "Serve the model as one that embeds or classifies. `auto` goes by the checkpoint."
    )
    pooler_config: dict[str, Any] | None = option(
        None, 'JSON with settings that replace a pooling model\'s own, such as `{"pooling_type": "MEAN"}`.'
    )
    skip_tokenizer_init: bool = option(False, "Load no tokenizer: prompts are token ids, and outputs have no text.")
    chat_template: str | None = option(None, "A Jinja chat template, or a file with one, instead of the tokenizer's.")
    hf_overrides: dict[str, Any] | None = option(None, "JSON with values that replace those of `config.json`.")
    generation_config: str = option(
        "auto",
        "Where sampling defaults come from: `auto` is the model's file, `vllm` none, and anything else a folder.",
    )
    override_generation_config: dict[str, Any] | None = option(
        None,
        "JSON with values that replace the sampling defaults of `--generation-config`.",
    )
    load_format: Literal["auto", "safetensors", "pt", "dummy"] = option(
        "auto",
        "Which weight files to load. `auto` takes safetensors, or else `pytorch_model.bin` (`pt`). `dummy` makes "
        "seeded random weights, and needs only `config.json`.",
    )
    quantization: Method | None = option(
        None,
        "Quantization of the weights. `fp8` quantizes a dense checkpoint as it loads. A quantized checkpoint is "
        "recognized without this flag.",
    )
    device: Literal["auto", "cuda", "cpu"] = option(
        "auto", "Where the model runs. `auto` takes a GPU where there is one."
    )
    dtype: Literal["auto", "bfloat16", "float16", "half", "float32", "float"] = option(
        "auto",
        "Type of the activations, and of weights that are not quantized. `auto` is 16 bits on a GPU and float32 on "
        "the CPU.",
    )
    kv_cache_dtype: Literal["auto", "fp8", "fp8_e4m3"] = option(
        "auto", "Type of the KV cache. `fp8` keeps keys and values in 8 bits. `auto` is the type of `--dtype`."
    )
    seed: int = option(
        0,
        "Seeds dummy weights, and requests that bring no seed. Unless it is given, a server seeds those at random.",
        minimum=0,
    )
    max_model_len: int | None = option(
        None,
        "Limit on prompt plus output tokens. Default (or -1): the model's, lowered to what the cache holds.",
        minimum=-1,
    )
    gpu_memory_utilization: float | None = option(
        None, f"Share of the GPU's memory that the engine may use in all. Default: {DEFAULT_GPU_MEMORY_UTILIZATION}."
    )
    kv_cache_tokens: int | None = option(
        None,
        "Size of the KV cache, as the tokens that it holds in every layer, rounded up to whole blocks. A hybrid model "
        "gets the room for one sequence's states besides.",
    )
    kv_cache_memory_bytes: int | None = option(None, "Size of the KV cache in bytes, rounded down to whole blocks.")
    block_size: Literal[16, 32, 64, 128, 256] | None = option(
        None, "Tokens in a block of the KV cache. Default: 64 on a GPU, 16 on the CPU."
    )
    max_num_batched_tokens: int | None = option(
        None,
        "Most tokens in a step; the memory plan may lower it. Default: 8192 on a GPU (16384 for an encoder), 512 on "
        "the CPU.",
    )
    interactive: bool | None = option(
        None,
        "Lower the default of `--max-num-batched-tokens` to 2048 on a GPU, for steadier streams, and raise the "
        "priority of requests that have waited long. Default: on for the server, otherwise off.",
    )
    max_num_seqs: int | None = option(
        None, "Most sequences in a step. Default: 512 on a GPU with 40 GB or more, otherwise 128."
    )
    swap_space: float | None = option(
        None, "GiB of host memory for evicted KV blocks, taken as needed. Default: 4 on a GPU, 0 on the CPU."
    )
    standby: bool | None = option(
        None, "Keep a second engine warm, to take over at once. Default: on for the server, otherwise off."
    )
    step_timeout: float | None = option(
        None, "Seconds without a finished step before an engine is replaced. Default: 30 on a GPU, 300 on the CPU."
    )
    tensor_parallel_size: int = option(1, "Ranks that shard each layer. A rank is a process, with a GPU of its own.")
    pipeline_parallel_size: int = option(
        1, "Pipeline stages that the layers are divided among, each with `--tensor-parallel-size` ranks."
    )
    data_parallel_size: int = option(1, "Replicas of the whole engine, behind one front.")
    data_parallel_routing: Literal["prefix", "load"] = option(
        "prefix",
        "How a request's replica is chosen. `prefix` weighs what each replica has cached against its load. `load` "
        "goes by the load alone.",
    )
    prefill_instances: int | None = option(
        None,
        "Engines that only compute prompts. Any `--prefill-*` or `--decode-*` flag turns split serving on. Default: 1.",
    )
    decode_instances: int | None = option(
        None, "Engines that take over after the first token, with split serving. Default: 1."
    )
    prefill_tensor_parallel_size: int | None = option(
        None, "Ranks that shard each layer in a prefill instance. Default: `--tensor-parallel-size`."
    )
    prefill_pipeline_parallel_size: int | None = option(
        None, "Pipeline stages of a prefill instance. Default: `--pipeline-parallel-size`."
    )
    prefill_max_num_seqs: int | None = option(
        None, "Most sequences in a step of a prefill instance. Default: `--max-num-seqs`."
    )
    prefill_max_num_batched_tokens: int | None = option(
        None, "Most tokens in a step of a prefill instance. Default: `--max-num-batched-tokens`."
    )
    decode_tensor_parallel_size: int | None = option(
        None, "Ranks that shard each layer in a decode instance. Default: `--tensor-parallel-size`."
    )
    decode_pipeline_parallel_size: int | None = option(
        None, "Pipeline stages of a decode instance. Default: `--pipeline-parallel-size`."
    )
    decode_max_num_seqs: int | None = option(
        None, "Most sequences in a step of a decode instance. Default: `--max-num-seqs`."
    )
    decode_max_num_batched_tokens: int | None = option(
        None, "Most tokens in a step of a decode instance. Default: `--max-num-batched-tokens`."
    )
    distributed_executor_backend: Literal["mp", "uni", "ray"] = option(
        "mp", "Where the ranks run. `ray` places them on a Ray cluster. `mp` and `uni` both start them on this machine."
    )
    speculative_model: str | None = option(
        None,
        "The drafter for speculative decoding: the hub id or folder of a draft head or a small model, `mtp` for the "
        "head in the model's own checkpoint, or `ngram` to look drafts up in the sequence. Default: `mtp`, if the "
        "checkpoint has that head.",
    )
    num_speculative_tokens: int | None = option(
        None,
        f"Most tokens drafted for a sequence in a step, up to {MAX_DRAFTS}; 0 turns drafting off. Default: "
        f"{DEFAULT_MTP_DRAFTS} for `mtp`, one less than its block for DFlash, and otherwise {DEFAULT_DRAFTS}.",
        minimum=0,
    )
    adaptive_drafting: bool = option(True, "Draft fewer tokens, or none, where measurements show that to be faster.")
    speculative_model_quantization: Method | None = option(
        None, "Quantization of the draft model's weights. `fp8` quantizes a dense checkpoint as it loads."
    )
    speculative_model_revision: str | None = option(None, "Branch, tag or commit of the draft model on the hub.")
    speculative_max_model_len: int | None = option(
        None, "Sequences with more tokens than this get no drafts. Default: the draft model's positions."
    )
    speculative_disable_by_batch_size: int | None = option(None, "Steps with more sequences than this get no drafts.")
    ngram_prompt_lookup_max: int | None = option(
        None, f"Longest run of tokens that `ngram` looks up, up to {MAX_NGRAM_LENGTH}. Default: 5."
    )
    ngram_prompt_lookup_min: int | None = option(None, "Shortest run of tokens that `ngram` looks up. Default: 2.")
    language_model_only: bool = option(False, "Load no vision tower, and refuse images.")
    limit_mm_per_prompt: dict[str, Any] | None = option(
        None,
        'JSON with the most images in a prompt, such as `{"image": 4}`; 0 loads no vision tower. '
        f"Default: {DEFAULT_MAX_IMAGES}.",
    )
    mm_processor_kwargs: dict[str, Any] | None = option(
        None,
        'JSON with settings that replace those of the model\'s image processor, such as `{"max_pixels": 1048576}`.',
    )
    mm_processor_cache_gb: float | None = option(
        None, f"GiB of host memory for preprocessed images, taken as needed. Default: {DEFAULT_IMAGE_CACHE_GB}."
    )
    max_image_pixels: int | None = option(
        None, f"Most pixels that an image may have as it is sent. Default: {DEFAULT_MAX_IMAGE_PIXELS}."
    )
    allowed_media_domains: list[str] | None = option(
        None,
        "The only hosts from which images are fetched, whether their addresses are public or not. Default: any host "
        "with a public address.",
    )
    allowed_local_media_path: str | None = option(None, "A folder whose images a request may name by `file://` URLs.")
    enable_lora: bool = option(False, "Keep slots for LoRA adapters on the device.")
    lora_modules: list[str] | None = option(
        None, "Adapters to load at the start, each as `NAME=PATH` or as JSON. It turns `--enable-lora` on."
    )
    max_loras: int | None = option(
        None, f"Most adapters in a step; others wait their turn. Default: {DEFAULT_MAX_LORAS}."
    )
    max_lora_rank: int | None = option(
        None,
        f"Highest rank of an adapter, up to {MAX_LORA_RANK}. Default: {DEFAULT_LORA_RANK}, or the highest in "
        "`--lora-modules`.",
    )
    max_cpu_loras: int | None = option(
        None, f"Most adapters that are kept from `LoRARequest`s, and so not read again. Default: {DEFAULT_CPU_LORAS}."
    )
    enable_prefix_caching: bool = option(True, "Reuse cached blocks between requests that start alike.")
    enforce_eager: bool = option(False, "Use no CUDA graphs.")
    max_logprobs: int = option(20, "Most top logprobs that a request may ask for; -1 lifts the limit.", minimum=-1)
    log_level: LogLevel | None = option(
        None, "The least severe lines to log. Default: `VLLM_LOGGING_LEVEL`, or else `INFO` for the server."
    )
    disable_log_stats: bool | None = option(
        None, "Turn off the line of statistics that is logged every 10 s. Default: off for the server, otherwise on."
    )
    enable_log_requests: bool = option(False, "Log each request's prompt and parameters, escaped.")
    max_log_len: int | None = option(
        None, "Most characters or ids of a prompt that are logged. Default: all.", minimum=0
    )
    otlp_traces_endpoint: str | None = option(
        None, "Send a trace of each request to this OpenTelemetry collector, such as `http://localhost:4317`."
    )
    # vLLM's method, if it names a kind of head. The front refuses a `speculative_model` of any other kind.
    spec_method: str | None = None

    @property
    def num_ranks(self) -> int:
        """Return the number of ranks in one engine."""
        return self.tensor_parallel_size * self.pipeline_parallel_size

    @property
    def total_ranks(self) -> int:
        """Return the number of ranks in all replicas together."""
        return sum(count * each.options.num_ranks for each, count in self._replica_counts())

    @property
    def is_split(self) -> bool:
        return any(getattr(self, name) for name in SPLIT_OPTIONS)

    @property
    def replicas(self) -> list[Replica]:
        """Return every replica. With split serving, the prefill instances come before the decode instances."""
        return [each for each, count in self._replica_counts() for _ in range(count)]

    def _replica_counts(self) -> Iterator[tuple[Replica, int]]:
        """Yield each kind of replica with the number of its instances."""
        if not self.is_split:
            yield Replica("engine", self), self.data_parallel_size
            return
        for stage in STAGES:
            own: dict[str, Any] = {
                name: getattr(self, f"{stage}_{name}") or getattr(self, name) for name in STAGE_SIZES
            }
            own |= dict.fromkeys(SPLIT_OPTIONS) | {"data_parallel_routing": "prefix"}
            num_instances = getattr(self, f"{stage}_instances") or 1
            yield Replica(stage, dataclasses.replace(self, **own)), num_instances

    @property
    def max_drafts(self) -> int:
        """Return the most tokens that a sequence may draft in a step, once the front has settled the drafter."""
        if self.speculative_model is None:
            return 0
        if self.num_speculative_tokens is not None:
            return self.num_speculative_tokens
        return DEFAULT_MTP_DRAFTS if self.speculative_model == MTP else DEFAULT_DRAFTS

    @property
    def drafting_options(self) -> list[str]:
        """Name the given options that tune any drafter. Without a `speculative_model`, they ask for the MTP head."""
        given = [name for name in DRAFTER_OPTIONS if getattr(self, name)]
        return given if self.adaptive_drafting else [*given, "adaptive_drafting"]

    @property
    def ngram_lengths(self) -> range:
        """Return the lengths that `ngram` looks up. The default of one bound gives way to the other, if that is set."""
        shortest = self.ngram_prompt_lookup_min or min(2, self.ngram_prompt_lookup_max or 2)
        longest = self.ngram_prompt_lookup_max or max(5, shortest)
        return range(shortest, longest + 1)

    @property
    def max_images(self) -> int:
        """Return the most images that a prompt may have. With 0, no vision tower is loaded."""
        limit: int = (self.limit_mm_per_prompt or {}).get("image", DEFAULT_MAX_IMAGES)
        return 0 if self.language_model_only else limit

    @property
    def image_options(self) -> list[str]:
        """Name the given options that have an effect only if the model takes images."""
        given = [name for name in IMAGE_OPTIONS if getattr(self, name)]
        return [*given, "limit_mm_per_prompt"] if (self.limit_mm_per_prompt or {}).get("image") else given

    @property
    def lora_requests(self) -> list[LoRARequest]:
        return parse_lora_modules(self.lora_modules or [])

    @property
    def lora_limits(self) -> LoRALimits:
        return LoRALimits(self.max_loras or DEFAULT_MAX_LORAS, self.max_lora_rank or DEFAULT_LORA_RANK)

    def for_draft(self) -> "EngineOptions | None":
        """Return the options with which a drafter's own checkpoint is fetched and loaded, or None if it has none."""
        if self.speculative_model is None or self.speculative_model in (NGRAM, MTP) or not self.max_drafts:
            return None
        return dataclasses.replace(
            self,
            model=self.speculative_model,
            revision=self.speculative_model_revision,
            quantization=self.speculative_model_quantization,
            tensor_parallel_size=1,  # rank 0 has the whole draft model
            pipeline_parallel_size=1,
            tokenizer=None,
            tokenizer_revision=None,
            hf_overrides=None,
            runner="generate",
            language_model_only=True,
            limit_mm_per_prompt=None,
            mm_processor_kwargs=None,
            model_impl="relight" if self.model_impl == "relight" else "auto",
        )

    def for_head(self) -> "EngineOptions":
        """Return the options with which a draft head is loaded. The ranks divide it as they do the model."""
        return dataclasses.replace(self.for_draft() or self, tensor_parallel_size=self.tensor_parallel_size)

    def without_effect(self) -> list[str]:
        """Return a notice for each given option that the other options leave without effect."""
        tokenizer, draft = self.tokenizer or self.model, self.speculative_model or ""
        fetched = [self.model, tokenizer, draft] if self.for_draft() else [self.model, tokenizer]
        reasons: dict[str, str] = {}
        if all(map(_is_folder, fetched)) and not self.enable_lora:
            reasons["download_dir"] = reasons["hf_token"] = "nothing comes from the hub"
        if _is_folder(self.model):
            reasons["revision"] = "the model is a folder"
        if self.skip_tokenizer_init:
            reasons["tokenizer_revision"] = "skip_tokenizer_init is set"
        elif _is_folder(tokenizer):
            reasons["tokenizer_revision"] = "the tokenizer is a folder"
        if self.num_speculative_tokens == 0:
            reasons["speculative_model"] = "num_speculative_tokens is 0"
        if _is_folder(draft):
            reasons["speculative_model_revision"] = "the draft model is a folder"
        if not self.enable_lora:
            reasons |= dict.fromkeys(LORA_SIZES, "enable_lora is not set")
        if not self.enable_log_requests:
            reasons["max_log_len"] = "requests are logged only with enable_log_requests"
        return [f"{name} has no effect: {why}" for name, why in reasons.items() if getattr(self, name) is not None]

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if isinstance(value, os.PathLike):
                object.__setattr__(self, name, os.fspath(value))
        check_options(self)
        if not isinstance(self.model, str) or INVALID_NAME_CHARS.search(self.model):
            raise StartupError(f"model must be a hub id or a folder, got {self.model!r}")
        if self.max_model_len == -1:
            object.__setattr__(self, "max_model_len", None)
        if self.max_model_len is not None and self.max_model_len < 2:
            raise StartupError(f"max_model_len must be at least 2, got {self.max_model_len}")
        if self.gpu_memory_utilization is not None and not 0 < self.gpu_memory_utilization <= 1:
            raise StartupError(
                f"gpu_memory_utilization must be above 0 and at most 1, got {self.gpu_memory_utilization}"
            )
        if self.step_timeout is not None and self.step_timeout < 0.1:
            raise StartupError(f"step_timeout must be at least 0.1, got {self.step_timeout}")
        if self.kv_cache_tokens and self.kv_cache_memory_bytes:
            raise StartupError("kv_cache_tokens and kv_cache_memory_bytes both size the cache; give one of them")
        if self.skip_tokenizer_init and (self.tokenizer or self.chat_template):
            raise StartupError("skip_tokenizer_init loads no tokenizer, so tokenizer and chat_template cannot be used")
        if self.lora_requests:
            object.__setattr__(self, "enable_lora", True)
        if self.max_lora_rank and self.max_lora_rank > MAX_LORA_RANK:
            raise StartupError(f"max_lora_rank must be at most {MAX_LORA_RANK}, got {self.max_lora_rank}")
        if self.runner == "generate" and (self.convert in ("embed", "classify") or self.pooler_config):
            name = "pooler_config" if self.pooler_config else f"convert {self.convert!r}"
            raise StartupError(f"{name} is for a pooling model, so it cannot be used with runner 'generate'")
        self._check_layout()
        self._check_drafting()
        self._check_image_limit()

    def _check_layout(self) -> None:
        if self.is_split and self.data_parallel_size > 1:
            raise StartupError("with split serving, give prefill_instances and decode_instances for data_parallel_size")
        if (ranks := self.total_ranks) > MAX_RANKS:
            sizes = "instances and their parallel sizes come" if self.is_split else "three parallel sizes multiply"
            raise StartupError(f"the {sizes} to {ranks} ranks, and the most is {MAX_RANKS}")
        if self.data_parallel_routing != "prefix" and all(count == 1 for _, count in self._replica_counts()):
            raise StartupError(
                "data_parallel_routing needs a data_parallel_size above 1, or a stage of several instances"
            )
        for name in STAGE_SIZES:
            if getattr(self, name) not in (None, 1) and all(getattr(self, f"{stage}_{name}") for stage in STAGES):
                raise StartupError(f"{name} would have no effect, since each stage has its own; leave it out")

    def _check_drafting(self) -> None:
        drafter = self.speculative_model
        if drafter is not None and INVALID_NAME_CHARS.search(drafter):
            raise StartupError(f"speculative_model must be a hub id, a folder, {MTP!r} or {NGRAM!r}, got {drafter!r}")
        for names, usable, needed in [
            (NGRAM_OPTIONS, drafter == NGRAM, f"speculative_model {NGRAM!r}"),
            (DRAFT_MODEL_OPTIONS, drafter not in (None, NGRAM, MTP), "a draft model as speculative_model"),
        ]:
            given = [name for name in names if getattr(self, name)]
            if given and not usable:
                raise StartupError(f"{given[0]} needs {needed}")
        if drafter is None and self.num_speculative_tokens == 0 and self.drafting_options:
            raise StartupError(f"{self.drafting_options[0]} would have no effect, since num_speculative_tokens is 0")
        limits = {"num_speculative_tokens": MAX_DRAFTS} | dict.fromkeys(NGRAM_OPTIONS, MAX_NGRAM_LENGTH)
        for name, limit in limits.items():
            value = getattr(self, name)
            if value is not None and value > limit:
                raise StartupError(f"{name} must be at most {limit}, got {value}")
        if not self.ngram_lengths:
            raise StartupError(
                f"ngram_prompt_lookup_min {self.ngram_prompt_lookup_min} is above ngram_prompt_lookup_max "
                f"{self.ngram_prompt_lookup_max}"
            )

    def _check_image_limit(self) -> None:
        limits = self.limit_mm_per_prompt or {}
        if others := limits.keys() - {"image"}:
            raise StartupError(f"limit_mm_per_prompt has {min(others)!r}, and only images are supported")
        try:
            checks.integer("limit_mm_per_prompt.image", limits.get("image", 0), 0)
        except InvalidRequestError as error:
            raise StartupError(str(error)) from None


def _is_folder(name: str) -> bool:
    return os.path.isdir(os.path.expanduser(name))
