"""How large an instance's cache is. Its GPUs have the room for weights and cache that the profiled engine had."""

from relight.core.shard import Shard
from relight.planner.layout import Instance
from relight.planner.scenario import Scenario
from relight.planner.timing.shape import Shape, is_profiled, outside_layers

COMMUNICATORS = 2 * 2**30  # bytes that the memory plan leaves to NCCL, for an engine and its standby


def room(scenario: Scenario) -> int:
    model, engine = scenario.profile.model, scenario.profile.engine
    token_bytes = 2 * model.num_layers * model.num_kv_heads * model.head_dim * engine.cache_itemsize
    return engine.weight_bytes + engine.cache_tokens * token_bytes


def weight_bytes(scenario: Scenario, shard: Shard) -> float:
    spec, model, engine = scenario.spec, scenario.profile.model, scenario.profile.engine
    in_layers: float = engine.weight_bytes - outside_layers(model) * scenario.itemsize
    if not is_profiled(spec, model):
        in_layers *= Shape.of(spec).total * spec.num_layers / max(model.num_parameters - outside_layers(model), 1)
    tables = 1 if spec.tied_head and shard.num_stages == 1 else shard.is_first + shard.is_last
    outside = tables * spec.vocab_size * spec.hidden_size * scenario.itemsize
    return (in_layers * len(shard.layers) / spec.num_layers + outside) / shard.tensor_size


def stages(scenario: Scenario, instance: Instance) -> list[Shard]:
    """A rank of each, from the first."""
    size, count = instance.tensor_size, instance.pipeline_size
    return [Shard(scenario.spec, size, count, stage * size) for stage in reversed(range(count))]


def cache_blocks(scenario: Scenario, instance: Instance) -> int:
    engine = scenario.profile.engine
    free = room(scenario) - COMMUNICATORS * (instance.gpus > 1 and engine.device == "cuda")
    tokens = min(
        (free - weight_bytes(scenario, shard)) / shard.kv_bytes_per_token(engine.cache_itemsize)
        for shard in stages(scenario, instance)
    )
    return max(int(tokens / engine.block_size), 0)
