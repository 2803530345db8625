"""Rounds through the graphs' fixed buffers and padding, with interpreted kernels and a stand-in for CUDA graphs."""

import contextlib

import pytest
import torch

from relight.engine.runner import prefix_finder
from relight.engine.runner.graphs import Graphs
from relight.engine.startup import startup
from tests.support.adapters import Reader, save_adapter
from tests.support.checkpoints import ids
from tests.support.engines import LocalEngine, record
from tests.support.families import save_variant
from tests.support.heads import HEADS, add_tensors, mtp_tensors, save_pair
from tests.support.paging import attention_kernels
from tests.support.samplings import check_same
from tests.support.vision import Prompts, draw, save_vision_variant, words
from tests.support.windows import SMALL_HEADS

kernels = pytest.importorskip("relight.ops.kernels")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(900),
    pytest.mark.skipif(torch.cuda.is_available(), reason="the kernels are not interpreted where there is a GPU"),
    pytest.mark.filterwarnings("ignore::RuntimeWarning"),  # NumPy's, in the interpreter, about infinities
]


class Replayed:
    """Like a graph, it keeps the tensors and the numbers of its capture, and reads only what those tensors hold now."""

    capturing = None
    num_replays = 0

    def capture_begin(self, *_, **__):
        Replayed.capturing = self

    def capture_end(self):
        Replayed.capturing = None

    def replay(self):
        Replayed.num_replays += 1
        self.output.copy_(self.compute(self.make_input()))


@pytest.fixture
def graphs(monkeypatch):
    def capture(self, compute, inputs, *rest):
        model_input = inputs.model_input

        def note_input(*arguments, **named):
            if graph := Replayed.capturing:
                graph.make_input = lambda: model_input(*arguments, **named)
            return model_input(*arguments, **named)

        def note_compute(given):
            output = compute(given)
            if graph := Replayed.capturing:
                graph.compute, graph.output = compute, output
            return output

        inputs.model_input = note_input
        initialize(self, note_compute, inputs, *rest)

    initialize = Graphs.__init__
    monkeypatch.setattr(Graphs, "__init__", capture)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", Replayed)
    for name in "graph_pool_handle", "Stream", "synchronize", "stream":
        monkeypatch.setattr(torch.cuda, name, lambda *_: contextlib.nullcontext())
    monkeypatch.setattr(startup, "warm_up_small_steps", lambda *_: None)


@pytest.mark.parametrize("drafter", [*HEADS, "model", "ngram"])
def test_the_same_tokens_and_the_same_verdicts(graphs, tiny, tmp_path, drafter):
    def run(engine):
        own = {"allowed_ids": (70, 71)} if drafter == "ngram" else {}
        outcomes = engine.run([record(ids(9 + 5 * seed), 12, temperature=6.0, seed=seed, **own) for seed in range(3)])
        return outcomes, engine.scheduler.load()

    folder, name = save_pair(tmp_path, drafter) if drafter in HEADS else (tiny, drafter.replace("model", str(tiny)))
    options = {"speculative_model": name, "adaptive_drafting": False, "num_speculative_tokens": 2}
    options |= {"max_num_seqs": 3, "max_num_batched_tokens": 24, "kv_cache_tokens": 8192}
    expected, counts = run(LocalEngine(folder, platform={"steps_in_flight": 2}, **options))
    Replayed.num_replays = 0
    platform = {"steps_in_flight": 2, "ops": kernels, "graphs": True}
    outcomes, load = run(LocalEngine(folder, platform=platform, **options))
    check_same(outcomes, expected)
    assert (load.draft_tokens, load.accepted_tokens) == (counts.draft_tokens, counts.accepted_tokens)
    assert min(load.draft_tokens, Replayed.num_replays) > 5


def test_rounds_that_move_back_share_a_prefix(graphs, tmp_path, passes, monkeypatch):
    """One layer has a window, so a step that shares has one more packet."""
    monkeypatch.setattr(prefix_finder, "MIN_SAVED_BY_PREFIX", 16)
    folder = save_variant(tmp_path, "gemma2", **SMALL_HEADS, num_hidden_layers=2)
    options = {"speculative_model": "ngram", "adaptive_drafting": False, "num_speculative_tokens": 2}
    options |= {"max_num_seqs": 3, "max_num_batched_tokens": 32, "block_size": 64}

    def run(**platform):
        engine = LocalEngine(folder, platform={"steps_in_flight": 2, **platform}, **options)
        prompts = [ids(64) + ids(length) for length in (1, 3, 9)]
        passes.clear()
        records = [record(each, 12, temperature=6.0, seed=len(each), allowed_ids=(70, 71)) for each in prompts]
        return engine.run(records), engine.scheduler.load()

    expected, counts = run()
    outcomes, load = run(ops=attention_kernels(16), graphs=True)
    check_same(outcomes, expected)
    assert 0 < load.accepted_tokens == counts.accepted_tokens < load.draft_tokens == counts.draft_tokens
    assert sum(bool(each.sharing and each.graph and each.alternatives) for each in passes) > 2


@pytest.mark.parametrize(("name", "drafter"), [("qwen3.5", "mtp"), ("gemma4-12b", "ngram")])
def test_rounds_after_an_image_take_graphs(graphs, tmp_path, passes, name, drafter):
    folder = save_vision_variant(tmp_path, name)
    if drafter == "mtp":
        add_tensors(folder, mtp_tensors(folder))
    options = {"speculative_model": drafter, "adaptive_drafting": False, "num_speculative_tokens": 2}
    options |= {"max_num_seqs": 2, "max_num_batched_tokens": 24, "kv_cache_tokens": 8192}
    sampling = {"temperature": 6.0} | ({"allowed_ids": (70, 71)} if drafter == "ngram" else {})
    prompts = [[words(3), draw(40, 24), words(2)], [words(9)]]
    records = [Prompts(folder).record(parts, 12, **sampling) for parts in prompts]
    expected = LocalEngine(folder, platform={"steps_in_flight": 2}, **options).run(records)
    engine = LocalEngine(folder, platform={"steps_in_flight": 2, "ops": kernels, "graphs": True}, **options)
    passes.clear()
    check_same(engine.run(records), expected)
    assert all(bool(each.graph) != bool(each.images) for each in passes)
    assert sum(bool(each.graph and each.alternatives) for each in passes) > 2


def test_steps_with_and_without_adapters_take_graphs_of_their_own(graphs, tiny, tmp_path, passes):
    options = {"enable_lora": True, "max_loras": 2, "max_num_seqs": 3, "max_num_batched_tokens": 24}
    options |= {"speculative_model": "ngram", "adaptive_drafting": False, "num_speculative_tokens": 2}
    read, sampling = Reader(tiny), {"temperature": 6.0, "allowed_ids": (70, 71)}
    adapters = [*(read(save_adapter(tiny, tmp_path / str(seed), seed)) for seed in range(3)), None]
    records = [record(ids(9 + n), 6 if it else 20, adapter=it, seed=n, **sampling) for n, it in enumerate(adapters)]
    expected = LocalEngine(tiny, platform={"steps_in_flight": 2}, **options).run(records)
    engine = LocalEngine(tiny, platform={"steps_in_flight": 2, "ops": kernels, "graphs": True}, **options)
    passes.clear()
    check_same(engine.run(records), expected)
    assert {each.graph.adapted for each in passes} == {False, True}
