"""All that an engine's start does differently for a model that generates, one that pools, and an encoder."""

from relight.core.messages import Plan
from relight.core.model import ModelSpec
from relight.engine.kv.groups import CacheConfig
from relight.engine.kv.headers import Headers
from relight.engine.kv.hybrid import make_cache_manager
from relight.engine.kv.manager import KVCacheManager
from relight.engine.kv.no_cache import NoCache
from relight.engine.runner.pooling_runner import PoolingRunner
from relight.engine.runner.runner import Runner
from relight.engine.scheduler.pooled_sequence import EncoderSequence, EveryTokenSequence
from relight.engine.scheduler.sequence import Sequence


class ModelKind:
    """A model that generates text. The other kinds override what differs."""

    runner_class: type[Runner] = Runner
    has_cache = True  # without one, there is no memory to plan, and so planning runs no step

    def __init__(self, spec: ModelSpec) -> None:
        self._spec = spec

    @property
    def sequence_class(self) -> type[Sequence]:
        return Sequence

    @property
    def prefers_float16(self) -> bool:
        """Whether it computes in float16 on a GPU that also has bfloat16, unless it can overflow."""
        return self._spec.stored_dtype == "float16"

    def gpu_step_tokens(self, *, interactive: bool) -> int:
        """Return the default of `max_num_batched_tokens` on a GPU."""
        return 2048 if interactive else 8192

    def largest_step(self, plan: Plan) -> int:
        """Return the most tokens that a step may have. Chunks that cannot be cut make it overrun its budget."""
        vision = self._spec.vision
        return plan.max_num_batched_tokens + (2 * (vision.min_chunk - 1) if vision else 0)

    def make_cache(self, config: CacheConfig, plan: Plan, headers: Headers | None) -> KVCacheManager:
        return make_cache_manager(config, plan.num_pages, plan.max_num_batched_tokens, headers)


class PoolingKind(ModelKind):
    """A decoder whose hidden states are pooled."""

    runner_class = PoolingRunner

    @property
    def sequence_class(self) -> type[Sequence]:
        assert self._spec.pooler
        return EveryTokenSequence if self._spec.pooler.reads_every_token else Sequence

    def gpu_step_tokens(self, *, interactive: bool) -> int:
        return 8192  # It has no streams to keep steady.


class EncoderKind(PoolingKind):
    """A pooling model whose tokens see each other in both directions, so that each sequence is one chunk."""

    has_cache = False

    @property
    def sequence_class(self) -> type[Sequence]:
        return EncoderSequence

    @property
    def prefers_float16(self) -> bool:
        """It normalizes after every block, so it needs the precision of float16 more than the range of bfloat16."""
        return self._spec.stored_dtype != "bfloat16"

    def gpu_step_tokens(self, *, interactive: bool) -> int:
        return 16384  # Encoders are small.

    def largest_step(self, plan: Plan) -> int:
        return plan.max_num_batched_tokens + plan.max_model_len

    def make_cache(self, config: CacheConfig, plan: Plan, headers: Headers | None) -> KVCacheManager:
        return NoCache(config, 0, 0)


def model_kind(spec: ModelSpec) -> ModelKind:
    if spec.is_encoder:
        return EncoderKind(spec)
    return PoolingKind(spec) if spec.pooler else ModelKind(spec)
