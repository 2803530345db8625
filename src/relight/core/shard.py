"""How a model is divided among the ranks of an engine."""

from dataclasses import dataclass

from relight.core.errors import StartupError
from relight.core.model import LayerSpec, ModelSpec, Recurrent


@dataclass(frozen=True)
class Shard:
    """One rank's part. Rank 0 samples, so the ranks count from the last stage to the first."""

    spec: ModelSpec
    tensor_size: int = 1
    num_stages: int = 1
    rank: int = 0

    @property
    def tensor_rank(self) -> int:
        """Its rank within the tensor-parallel group of its stage."""
        return self.rank % self.tensor_size

    @property
    def stage(self) -> int:
        return self.num_stages - 1 - self.rank // self.tensor_size

    @property
    def is_first(self) -> bool:
        """Whether its stage has the embedding."""
        return self.stage == 0

    @property
    def is_last(self) -> bool:
        """Whether its stage has the head."""
        return self.stage == self.num_stages - 1

    @property
    def layers(self) -> range:
        """Where the stages cannot be equal, the last ones are shorter, since the head takes time too."""
        each, rest = divmod(self.spec.num_layers, self.num_stages)
        start = self.stage * each + min(self.stage, rest)
        return range(start, start + each + (self.stage < rest))

    @property
    def needs_tower(self) -> bool:
        """Whether its layers take what a tower gives. Each such rank has all of the tower, and encodes every image."""
        vision = self.spec.vision
        return vision is not None and self.layers.start < max(vision.num_deep_layers, 1)

    @property
    def cache_layers(self) -> range:
        """Its numbers among `ModelSpec.cache_layers`. The last stage has the draft head."""
        return range(self.layers.start, len(self.spec.cache_layers)) if self.is_last else self.layers

    def heads(self, layer: LayerSpec) -> range:
        """Return the query heads of `layer` that this rank computes."""
        each = layer.num_heads // self.tensor_size
        return range(self.tensor_rank * each, (self.tensor_rank + 1) * each)

    def kv_heads(self, layer: LayerSpec) -> range:
        """Return the KV heads that this rank's heads read. With fewer KV heads than ranks, several hold the same."""
        heads, group = self.heads(layer), layer.num_heads // layer.cache.kv_heads
        return range(heads[0] // group, heads[-1] // group + 1)

    def kv_bytes_per_token(self, itemsize: int) -> int:
        """Return the bytes that one token's keys and values take in all of this rank's layers."""
        own = (self.spec.layers[number] for number in self.layers)
        layers = (layer for layer in own if layer.stores_kv)
        return sum(2 * len(self.kv_heads(layer)) * layer.cache.head_dim * itemsize for layer in layers)

    def state_bytes(self, itemsize: int) -> int:
        """Return the bytes of one sequence's state in all of this rank's recurrent layers."""
        own = (self.spec.layers[number] for number in self.layers)
        return sum(
            len(self.kv_heads(layer)) * layer.cache.state_bytes(itemsize)
            for layer in own
            if isinstance(layer.cache, Recurrent)
        )


def max_stages(spec: ModelSpec) -> int:
    """Return the most pipeline stages that a model allows. Nothing but the residual stream passes between stages."""
    is_entangled = any(layer.kv_source is not None or layer.embedding_size for layer in spec.layers)
    return 1 if is_entangled else spec.num_layers


def check_split(spec: ModelSpec, tensor_size: int, num_stages: int, prefix: str = "") -> None:
    """Refuse a split that this model does not allow, with the sizes that it does."""
    if num_stages > 1 and max_stages(spec) == 1 < spec.num_layers:
        raise StartupError(
            f"{prefix}pipeline_parallel_size {num_stages} cannot be used with a model whose layers share KV "
            "(num_kv_shared_layers) or have embeddings of their own (hidden_size_per_layer_input); "
            f"use {prefix}tensor_parallel_size instead"
        )
    if num_stages > spec.num_layers:
        raise StartupError(
            f"{prefix}pipeline_parallel_size {num_stages} exceeds this model's {spec.num_layers} layers; "
            f"the sizes that work are 1 to {spec.num_layers}"
        )
    kinds = list(dict.fromkeys(spec.layers))
    for layer in kinds:
        if not _divides(tensor_size, layer):
            sizes = [size for size in range(1, layer.num_heads + 1) if all(_divides(size, kind) for kind in kinds)]
            if isinstance(layer.cache, Recurrent):
                heads = f"{layer.cache.kv_heads} DeltaNet key heads"
            else:
                heads = f"{layer.num_heads} heads and {layer.cache.kv_heads} KV heads"
            raise StartupError(
                f"{prefix}tensor_parallel_size {tensor_size} cannot divide this model's {heads} evenly; "
                f"the sizes that work are {', '.join(map(str, sizes))}"
            )


def _divides(tensor_size: int, layer: LayerSpec) -> bool:
    """Say whether the ranks can share the layer's heads. Several may hold one KV head, but not one recurrent state."""
    heads, kv_heads = layer.num_heads, layer.cache.kv_heads
    if isinstance(layer.cache, Recurrent):
        return kv_heads % tensor_size == 0
    return heads % tensor_size == 0 and (kv_heads % tensor_size == 0 or tensor_size % kv_heads == 0)
