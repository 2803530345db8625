"""NCCL inside CUDA graphs, as far as one GPU can show it: in a group of one rank."""

from collections import Counter

import pytest
import torch

from relight.engine.distributed import process_groups
from relight.engine.distributed.process_groups import TorchGroup
from relight.engine.distributed.rendezvous import Rendezvous, RendezvousStore
from relight.engine.runner.forward import Forward
from relight.engine.runner.tables import Tables
from relight.engine.scheduler.sequence import Sequence
from relight.engine.startup.device import choose_platform
from relight.engine.startup.model import BlankModel
from relight.engine.startup.plan import blank_caches
from relight.engine.step import Chunk
from tests.support.checkpoints import ids, save_llama
from tests.support.engines import describe, record

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("_leave_the_card_empty")]


@pytest.fixture(scope="module")
def group():
    process_groups.configure("127.0.0.1")
    alone = TorchGroup("nccl", RendezvousStore(Rendezvous()), "alone", 0, 1)
    alone.share(torch.zeros(1, device="cuda"))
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
    [cache] = (torch.zeros_like(each, device="cuda") for each in blank_caches([model], platform, 4))
    tables = Tables(cache, 4, 64)
    for update in tables.note, tables.send:
        update([(row, 0, 1 + row) for row in range(4)])
    forward, chunks = Forward(model, cache, tables), []
    for row, length in enumerate([1, 1, 1, 29]):
        chunks.append(Chunk(sequence := Sequence(record(ids(length, row)), 64), 0, 0, length, True))
        sequence.row = row

    def counted(collective, *tensors, options):
        calls[torch.cuda.is_current_stream_capturing()] += 1
        run(collective, *tensors, options=options)

    monkeypatch.setattr(group, "_run", counted)
    eager = forward.run(forward.feed(chunks, every_token=True)[0]).clone()
    each_pass, written = calls[False], cache[:, :, 1:].clone()
    num_graphs = forward.capture_graphs(sequences=4, tokens_each=1, tokens=32)
    assert calls[True] == num_graphs * each_pass > 0

    calls.clear()
    cache.zero_()
    torch.testing.assert_close(forward.run(forward.feed(chunks)[0]), eager)
    torch.testing.assert_close(cache[:, :, 1:], written)
    assert not calls
