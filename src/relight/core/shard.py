"""How a model is divided among the ranks of an engine."""

from dataclasses import dataclass

from relight.core.errors import StartupError
from relight.core.model import ModelSpec


@dataclass(frozen=True)
class Shard:
    """One rank's part. Rank 0 samples, so the ranks count from the last stage to the first."""

    spec: ModelSpec
    tensor_size: int = 1
    num_stages: int = 1
    rank: int = 0

    @property
    def place(self) -> int:
        """Among the ranks of its stage."""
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
    def heads(self) -> range:
        each = self.spec.num_heads // self.tensor_size
        return range(self.place * each, (self.place + 1) * each)

    @property
    def kv_heads(self) -> range:
        """Those that its heads read. With fewer of them than ranks, several ranks hold the same one."""
        group = self.spec.num_heads // self.spec.num_kv_heads
        return range(self.heads[0] // group, self.heads[-1] // group + 1)

    def kv_bytes_per_token(self, itemsize: int) -> int:
        return 2 * len(self.layers) * len(self.kv_heads) * self.spec.head_dim * itemsize


def check_split(spec: ModelSpec, tensor_size: int, num_stages: int, prefix: str = "") -> None:
    """Refuse a split that this model does not allow, with the sizes that it does."""
    if num_stages > spec.num_layers:
        raise StartupError(
            f"{prefix}pipeline_parallel_size {num_stages} exceeds this model's {spec.num_layers} layers; "
            f"the sizes that work are 1 to {spec.num_layers}"
        )
    heads, kv_heads = spec.num_heads, spec.num_kv_heads
    sizes = [n for n in range(1, heads + 1) if heads % n == 0 and (kv_heads % n == 0 or n % kv_heads == 0)]
    if tensor_size not in sizes:
        raise StartupError(
            f"{prefix}tensor_parallel_size {tensor_size} cannot divide this model's {heads} heads and {kv_heads} KV "
            f"heads evenly; the sizes that work are {', '.join(map(str, sizes))}"
        )
