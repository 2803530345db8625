"""How large an instance's cache is. Its GPUs have the room for weights and cache that the profiled engine had."""

from typing import NamedTuple

from relight.core.model import Paged
from relight.core.shard import Shard
from relight.engine.kv.groups import CacheConfig
from relight.engine.kv.layout import CacheLayout, Itemsizes
from relight.planner.layout import Instance
from relight.planner.scenario import Scenario
from relight.planner.timing.shape import Shape, is_profiled, outside_layers

COMMUNICATORS = 2 * 2**30  # bytes that the memory plan leaves to NCCL, for an engine and its standby


def room(scenario: Scenario) -> int:
    """Return the bytes that the profiled engine had for its weights and its cache."""
    model, engine = scenario.profile.model, scenario.profile.engine
    per_token = model.kv_per_token or 2 * model.num_paged_layers * model.num_kv_heads * model.head_dim
    return engine.weight_bytes + engine.cache_tokens * per_token * engine.cache_itemsize


def weight_bytes(scenario: Scenario, shard: Shard) -> float:
    spec, model, engine = scenario.spec, scenario.profile.model, scenario.profile.engine
    in_layers: float = engine.weight_bytes - outside_layers(model) * scenario.itemsize
    if not is_profiled(spec, model):
        in_layers *= Shape.of(spec).total * spec.num_layers / max(model.num_parameters - outside_layers(model), 1)
    tables = 1 if spec.tied_head and shard.num_stages == 1 else shard.is_first + shard.is_last
    outside = tables * spec.vocab_size * spec.hidden_size * scenario.itemsize
    undivided = Shape.of(spec).embedding * spec.num_layers * scenario.itemsize
    return (
        max(in_layers - undivided, 0) * len(shard.layers) / spec.num_layers + outside
    ) / shard.tensor_size + undivided


def stage_shards(scenario: Scenario, instance: Instance) -> list[Shard]:
    """Return one rank of each of an instance's pipeline stages, from the first."""
    size, count = instance.tensor_size, instance.pipeline_size
    return [Shard(scenario.spec, size, count, stage * size) for stage in reversed(range(count))]


class CacheSize(NamedTuple):
    config: CacheConfig
    num_pages: int
    page_bytes: int  # on a rank of the first stage

    def holds(self, length: int) -> bool:
        """Say whether a sequence can reach `length` tokens."""
        return self.config.peak_pages(length) <= self.num_pages


def cache_size(scenario: Scenario, instance: Instance) -> CacheSize:
    """Size an instance's cache as its memory plan would: the stage with the least room decides."""
    engine = scenario.profile.engine
    free = room(scenario) - COMMUNICATORS * (instance.gpus > 1 and engine.device == "cuda")
    itemsizes = Itemsizes(cache=engine.cache_itemsize, model=scenario.itemsize)
    layouts = [CacheLayout(shard, engine.block_size, itemsizes) for shard in stage_shards(scenario, instance)]
    config, page_bytes = layouts[0].config, [layout.page_bytes for layout in layouts]
    pages = min(
        (free - weight_bytes(scenario, each.shard)) / size for each, size in zip(layouts, page_bytes, strict=True)
    )
    return CacheSize(config, max(int(pages / config.pages_per_block), 0) * config.pages_per_block, page_bytes[0])


def handed_over_bytes(scenario: Scenario, shard: Shard, prompt_len: float) -> float:
    """Return the bytes of a rank's KV that a prompt of this length hands over. A layer's window bounds its part."""
    num_elements = 0.0
    for number in shard.layers:
        layer = scenario.spec.layers[number]
        if isinstance(layer.cache, Paged) and layer.stores_kv:
            num_tokens = min(prompt_len, layer.cache.window or prompt_len)
            num_elements += 2 * num_tokens * len(shard.kv_heads(layer)) * layer.cache.head_dim
    return num_elements * scenario.profile.engine.cache_itemsize + shard.state_bytes(scenario.itemsize)
