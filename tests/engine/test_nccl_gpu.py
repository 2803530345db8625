"""NCCL inside CUDA graphs, as far as one GPU can show it: in a group of one rank."""

from collections import Counter

import pytest
import torch

from relight.engine.distributed import process_groups
from relight.engine.distributed.process_groups import TorchGroup
from relight.engine.distributed.rendezvous import Rendezvous, RendezvousStore
from relight.engine.kv.layout import CacheLayout
from relight.engine.kv.store import KVStore, blank_buffer
from relight.engine.runner.forward import Forward
from relight.engine.runner.graphs import GraphLimits
from relight.engine.runner.tables import Tables
from relight.engine.startup.device import choose_platform
from relight.engine.startup.model import BlankModel
from relight.engine.step import Chunk
from tests.support.checkpoints import ids, save_llama
from tests.support.engines import describe

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("_leave_the_card_empty")]


@pytest.fixture(scope="module")
def group():
    process_groups.configure("127.0.0.1")
    alone = TorchGroup("nccl", RendezvousStore(Rendezvous()), "alone", 0, 1)
    alone.broadcast(torch.zeros(1, device="cuda"))
    return alone


def test_each_collective_is_replayed(group):
    x, graph = torch.zeros(4, 8, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        gathered = group.all_gather(group.broadcast(group.all_reduce(x * 2)))
    for value in 1, 5:
        x.fill_(value)
        graph.replay()
        assert torch.equal(gathered, torch.full((1, 4, 8), 2.0 * value, device="cuda"))


@pytest.mark.parametrize(("stages", "rank"), [(1, 0), (3, 2)], ids=["tensor", "middle stage"])
@torch.inference_mode()
def test_a_shards_graphs_hold_its_collectives(tmp_path, group, monkeypatch, stages, rank):
    sizes = {"tensor_parallel_size": 2, "pipeline_parallel_size": stages, "device": "cuda", "dtype": "float32"}
    options, spec = describe(save_llama(tmp_path, num_hidden_layers=3), sizes)
    platform = choose_platform(options, spec, [])
    blank = BlankModel(options, spec, platform, rank=rank)
    blank.load(lambda blanks: [torch.empty_like(each, device="cuda") for each in blanks])
    model, calls, run = blank.model, Counter(), group._run
    model.groups.tensor_parallel = model.groups.previous_stage = model.groups.next_stage = group
    layout = CacheLayout(model.shard, platform.block_size, platform.itemsizes)
    cache = torch.zeros_like(blank_buffer(layout, 4 * layout.config.pages_per_block, torch.float32), device="cuda")
    store = KVStore(layout, cache)
    tables = Tables(store, 4, 64)
    for update in tables.update_host, tables.update_device:
        update([(0, row, 0, 1 + row) for row in range(4)])
    forward = Forward(model, store, tables)
    chunks = [Chunk(row, 0, row, 0, length, ids(length, row), True) for row, length in enumerate([1, 1, 1, 29])]

    def counted(collective, *tensors, options):
        calls[torch.cuda.is_current_stream_capturing()] += 1
        run(collective, *tensors, options=options)

    monkeypatch.setattr(group, "_run", counted)
    eager = forward.run(forward.prepare(chunks, every_token=True)[0]).clone()
    each_pass, written = calls[False], cache[:, :, 1:].clone()
    num_graphs = forward.capture_graphs(GraphLimits(max_num_seqs=4, max_tokens=32, max_decode_tokens=1))
    assert calls[True] == num_graphs * each_pass > 0

    calls.clear()
    cache.zero_()
    torch.testing.assert_close(forward.run(forward.prepare(chunks)[0]), eager)
    torch.testing.assert_close(cache[:, :, 1:], written)
    assert not calls
