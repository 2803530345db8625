"""A layout: which engines a server has, and how many of each."""

from typing import NamedTuple

from relight.core.handover import Role


class Instance(NamedTuple):
    """A kind of engine."""

    role: Role
    tensor_size: int = 1
    pipeline_size: int = 1
    budget: int = 2048  # tokens in a step
    remote: bool = False  # whether it pulls KV from other nodes

    @property
    def gpus(self) -> int:
        return self.tensor_size * self.pipeline_size


class Pool(NamedTuple):
    instance: Instance
    size: int


class Layout(NamedTuple):
    pools: tuple[Pool, ...]  # of one server: colocated engines, or prefill and then decode instances
    servers: int = 1  # several are one on each node, behind the user's own load balancer

    @property
    def is_split(self) -> bool:
        return len(self.pools) > 1

    @property
    def gpus(self) -> int:
        return self.servers * sum(instance.gpus * size for instance, size in self.pools)

    def options(self) -> dict[str, int]:
        """The keywords of one server."""
        options: dict[str, int] = {}
        for instance, size in self.pools:
            prefix = f"{instance.role}_" if self.is_split else ""
            sizes = {
                "instances" if self.is_split else "data_parallel_size": size,
                "tensor_parallel_size": instance.tensor_size,
                "pipeline_parallel_size": instance.pipeline_size,
                "max_num_batched_tokens": instance.budget,
            }
            options |= {prefix + name: value for name, value in sizes.items() if value > 1 or name == "instances"}
        return options
