"""Which layers and heads a rank has, and which splits are refused."""

import pytest

from relight import StartupError
from relight.core.model import LayerSpec, ModelSpec, Paged
from relight.core.shard import Shard, check_split


def layer(heads, kv_heads, head_dim=64):
    return LayerSpec(heads, head_dim, None, Paged(kv_heads, head_dim))


def spec(heads=9, kv_heads=3, layers=30, last=()):
    sizes = {"layers": (layer(heads, kv_heads),) * layers + last, "hidden_size": 576}
    rest = {"vocab_size": 100, "max_positions": 100, "tied_head": False, "stored_dtype": None, "rope": None}
    return ModelSpec(folder="", architecture="LlamaForCausalLM", config={}, **sizes, **rest)


def test_rank_0_has_the_last_stage_and_that_is_no_longer_than_the_others():
    shards = [Shard(spec(), 3, 4, rank) for rank in range(0, 12, 3)]
    assert [shard.layers for shard in shards] == [range(23, 30), range(16, 23), range(8, 16), range(8)]
    assert [shard.is_last for shard in shards] == [True, False, False, False]
    assert [shard.is_first for shard in shards] == [False, False, False, True]


def test_kv_heads_are_replicated_where_there_are_fewer_than_ranks():
    shards = [Shard(spec(8, 2), 4, 2, rank) for rank in range(4, 8)]
    assert [list(shard.heads(layer(8, 2))) for shard in shards] == [[0, 1], [2, 3], [4, 5], [6, 7]]
    assert [list(shard.kv_heads(layer(8, 2))) for shard in shards] == [[0], [0], [1], [1]]
    assert shards[0].kv_bytes_per_token(2) == Shard(spec(8, 2)).kv_bytes_per_token(2) / 4


def test_a_tokens_bytes_are_summed_over_the_stages_own_layers():
    mixed = spec(8, 4, layers=3, last=(layer(8, 1, 256),))
    assert [Shard(mixed, 2, 2, rank).kv_bytes_per_token(2) for rank in (0, 2)] == [4 * (128 + 256), 4 * (128 + 128)]


@pytest.mark.parametrize(
    ("model", "tensor", "stages", "message"),
    [
        (spec(), 2, 1, "tensor_parallel_size 2 cannot divide .* 9 heads and 3 KV heads .* work are 1, 3, 9$"),
        (spec(6, 2), 3, 1, "work are 1, 2, 6$"),
        (spec(12, 6, last=(layer(12, 4),)), 6, 1, "12 heads and 4 KV heads .* work are 1, 2, 12$"),
        (spec(), 18, 1, "work are 1, 3, 9$"),
        (spec(), 1, 31, "pipeline_parallel_size 31 exceeds this model's 30 layers; .* 1 to 30$"),
    ],
)
def test_an_impossible_split_is_refused_with_the_sizes_that_work(model, tensor, stages, message):
    with pytest.raises(StartupError, match=message):
        check_split(model, tensor, stages)


@pytest.mark.parametrize("tensor", [1, 3, 9])
def test_the_sizes_that_a_refusal_names_are_allowed(tensor):
    check_split(spec(), tensor, 30)
