"""The seconds that one kind of instance takes for a step, and for pulling KV."""

import numpy as np

from relight.core.model import Paged
from relight.planner.layout import Instance
from relight.planner.scenario import Scenario
from relight.planner.timing.fit import Floats
from relight.planner.timing.memory import cache_size, stage_shards
from relight.planner.timing.shape import Shape, is_profiled, outside_layers
from relight.planner.timing.work import Work

GB = 1e9
# A hand-over within one H100: the seconds until its copy starts, and the rate at which a rank copies and checks it.
PULL_DELAY, PULL_RATE = 0.001, 64 * GB


class Costs:
    """A rank does its share of the profiled work at the profiled speed, and nothing overlaps with its transfers."""

    def __init__(self, scenario: Scenario, instance: Instance) -> None:
        spec, fit, options, engine = scenario.spec, scenario.fit, scenario.options, scenario.profile.engine
        shards, ranks = stage_shards(scenario, instance), instance.tensor_size
        self._engine = engine
        self.cache = cache_size(scenario, instance)
        self.max_num_seqs = min(engine.max_num_seqs, instance.budget)
        self._layers = [len(shard.layers) for shard in shards]
        self._paged_layers = [sum(isinstance(spec.layers[n].cache, Paged) for n in each.layers) for each in shards]
        self._launch, self._shared_launch = fit.launch * self._layers[0], fit.shared_launch * self._layers[0]
        latency, near = options.link_latency / 1e6, options.gpu_bandwidth * GB
        far = options.network_bandwidth * GB / options.gpus_per_node  # a GPU's share

        tokens = np.arange(instance.budget + 1.0)
        states, logits = (tokens * width * scenario.itemsize for width in (spec.hidden_size, spec.vocab_size))
        layer = fit.layer + _gemm_seconds(scenario, tokens) / ranks
        head_rows = np.ones_like(tokens) if scenario.profile.model.has_experts else tokens
        head = fit.gemm(head_rows) * spec.vocab_size * spec.hidden_size / ranks
        if ranks > 1:  # in a ring, an all-reduce sends twice what an all-gather does
            layer += 2 * (latency + 2 * (ranks - 1) / ranks * states / near)
            head += 2 * latency + (ranks - 1) / ranks * logits / near
        hop = latency + states / (far if instance.gpus > options.gpus_per_node else near)
        self._layer: list[float] = layer.tolist()
        self._head: list[float] = head.tolist()
        self._hop: list[float] = hop.tolist()

        first, _ = spec.paged_layers[0]
        kv_width = len(shards[0].kv_heads(first)) * first.cache.head_dim
        width = len(shards[0].heads(first)) * first.head_dim
        sequence, key, pair, earlier, self._prompts, shared, self._sharing = fit.attention
        self._shared = shared * width if fit.measured.shared else key * kv_width  # unmeasured, it saves nothing
        self._attention = sequence * kv_width, key * kv_width, pair * width, earlier * width
        self._states = [key * shard.state_bytes(scenario.itemsize) / (2 * engine.cache_itemsize) for shard in shards]
        link_rate = min(far, options.socket_bandwidth * GB) if instance.remote else near
        self._pull_rate = min(PULL_RATE, link_rate)

    def step(self, work: Work) -> list[float]:
        """Return the seconds that each pipeline stage takes for a step, and for passing its result on."""
        sequence, key, pair, earlier = self._attention
        layer, attention = self._layer[work.tokens], sequence * work.sequences + key * work.keys
        if work.pairs:
            attention += self._prompts + pair * work.pairs + earlier * work.earlier
        if work.shared:
            attention += self._sharing + self._shared * work.shared
        hop = self._hop[work.tokens]
        seconds = [
            layers * layer + paged_layers * attention + state * work.sequences + hop
            for layers, paged_layers, state in zip(self._layers, self._paged_layers, self._states, strict=True)
        ]
        seconds[-1] += self._head[work.sequences] - hop
        return seconds

    def launch(self, work: Work) -> float:
        """Return the seconds that the host takes to launch one stage's step. More tensor ranks make it no shorter."""
        if work.has_graph(self._engine):
            return 0
        return self._shared_launch if work.shared else self._launch

    def pull(self, num_bytes: float) -> float:
        """Return the seconds of a pull in which each rank copies so many bytes. They do that side by side."""
        return PULL_DELAY + num_bytes / self._pull_rate


def _gemm_seconds(scenario: Scenario, tokens: Floats) -> Floats:
    """Return the seconds that one whole layer's GEMMs take for each number of tokens."""
    spec, model, gemm = scenario.spec, scenario.profile.model, scenario.fit.gemm
    if is_profiled(spec, model):  # the curve has its experts in it
        return gemm(tokens) * (model.num_active_parameters - outside_layers(model)) / model.num_layers
    shape = Shape.of(spec)
    seconds = gemm(tokens) * shape.common
    if shape.num_experts:  # tokens are taken to choose evenly
        used = shape.num_experts * (1 - (1 - shape.experts_per_token / shape.num_experts) ** np.maximum(tokens, 1))
        seconds += gemm(tokens * shape.experts_per_token / used) * used * shape.expert
    return seconds
