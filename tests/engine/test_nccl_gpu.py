"""NCCL inside CUDA graphs, as far as one GPU can show it: in a group of one rank."""

from collections import Counter

import pytest
import torch

from relight.engine.ranks import groups
from relight.engine.ranks.groups import TorchGroup
from relight.engine.ranks.roster import Roster, RosterStore
from relight.engine.run.forward import Forward
from relight.engine.run.tables import Tables
from relight.engine.schedule.sequence import Sequence
from relight.engine.schedule.step import Chunk
from relight.engine.start.device import choose_platform
from relight.engine.start.model import BlankModel
from relight.engine.start.plan import blank_caches
from tests.support.checkpoints import ids, save_llama
from tests.support.engines import describe, record

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("_leave_the_card_empty")]


@pytest.fixture(scope="module")
def group():
    groups.configure("127.0.0.1")
    alone = TorchGroup("nccl", RosterStore(Roster()), "alone", 0, 1)
    alone.share(torch.zeros(1, device="cuda"))
    return alone


def test_each_collective_is_replayed(group):
    x, graph = torch.zeros(4, 8, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        gathered = group.gather(group.share(group.sum(x * 2)))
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
    model.peers.stage = model.peers.before = model.peers.after = group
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
