"""The planner's options: the cluster, the limits and the profile."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Self

from relight.bench.serve.options import ServeOptions
from relight.core.declared import check_options, flag_of, option
from relight.core.errors import StartupError
from relight.core.options import MAX_RANKS

GPUS_PER_NODE = 8
POSITIVE = "ttft_ms", "tpot_ms", "gpu_bandwidth", "network_bandwidth", "socket_bandwidth"
NETWORK_OPTIONS = "network_bandwidth", "socket_bandwidth"
LINK_OPTIONS = "gpu_bandwidth", "link_latency", *NETWORK_OPTIONS
WORKLOAD_OPTIONS = (
    *("dataset_name", "dataset_path", "random_input_len", "random_output_len", "random_range_ratio"),
    *("random_prefix_len", "sharegpt_output_len", "custom_output_len", "skip_chat_template", "tokenizer"),
    *("random_turns", "think_time", "trust_remote_code", "seed"),
)

WorkloadOptions = dataclasses.make_dataclass(  # those of `relight bench serve` that decide the requests' lengths
    "WorkloadOptions",
    [
        (field.name, field.type, option(field.default, **field.metadata))
        for field in dataclasses.fields(ServeOptions)
        if field.name in WORKLOAD_OPTIONS
    ],
)


@dataclass(frozen=True)
class PlanOptions:
    ttft_ms: float = option(None, "Limit on the time to a request's first token. Required.")
    tpot_ms: float = option(None, "Limit on a request's mean time for each further token. Required.")
    attainment: float = option(0.9, "The share of requests that must meet both `--ttft-ms` and `--tpot-ms`.")
    gpus: int = option(None, "GPUs in all. Required.")
    nodes: int = option(None, f"Machines, which share the GPUs equally. Default: one for every {GPUS_PER_NODE} GPUs.")
    gpu_bandwidth: float = option(300.0, "GB/s that a GPU can send to others of its node.")
    network_bandwidth: float = option(25.0, "GB/s that a node can send to others.")
    socket_bandwidth: float = option(1.2, "GB/s at which one rank pulls KV from another node, over TCP.")
    link_latency: float = option(10.0, "Microseconds that an all-reduce, or a transfer between stages, adds.")
    profile: str = option("h100", "A file of `relight bench profile`, or the name of one that Relight ships.")
    hf_token: str | None = option(None, "Token for gated models. Default: `HF_TOKEN`, or the saved login.")
    whole: bool = option(False, "Simulate every instance of the finalists, however long that takes.")

    @classmethod
    def from_keywords(cls, given: dict[str, Any]) -> Self:
        """Also refuses a link that the cluster does not have."""
        options = cls(**given)
        unused = LINK_OPTIONS if options.gpus == 1 else NETWORK_OPTIONS if options.nodes == 1 else ()
        if name := next((name for name in unused if name in given), None):
            raise StartupError(f"{flag_of(name)} has no effect on one {'GPU' if options.gpus == 1 else 'node'}")
        if options.gpus_per_node == 1 and "gpu_bandwidth" in given:
            raise StartupError("--gpu-bandwidth has no effect with one GPU on each node")
        return options

    def __post_init__(self) -> None:
        check_options(self)
        if missing := [flag_of(name) for name in ("gpus", "ttft_ms", "tpot_ms") if getattr(self, name) is None]:
            raise StartupError(f"a plan needs {', '.join(missing)}")
        for name in POSITIVE:
            if not 1e-6 <= getattr(self, name) <= 1e9:
                raise StartupError(f"{name} must be between 1e-6 and 1e9, got {getattr(self, name):g}")
        if not 0.5 <= self.attainment <= 0.99:
            raise StartupError(f"attainment must be a share from 0.5 to 0.99, got {self.attainment:g}")
        if self.gpus > MAX_RANKS:
            raise StartupError(f"gpus must be at most {MAX_RANKS}, the most ranks of one server, got {self.gpus}")
        object.__setattr__(self, "nodes", self.nodes or -(-self.gpus // GPUS_PER_NODE))
        if self.gpus % self.nodes:
            raise StartupError(f"{self.nodes} nodes cannot have {self.gpus} GPUs in equal parts; set --nodes")

    @property
    def gpus_per_node(self) -> int:
        return self.gpus // self.nodes
