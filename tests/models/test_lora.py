"""Adapters that PEFT saved give PEFT's own logprobs, in every family and over every kind of weight."""

import pytest
import torch

from relight.core.lora import LoRALimits
from relight.models.lora import LoRASlots
from tests.support.adapters import PeftOracle, Reader, save_adapter, save_kinds
from tests.support.checkpoints import ids
from tests.support.engines import LocalEngine
from tests.support.families import VARIANTS, errors, save_variant, wandering
from tests.support.oracle import NEAR_TIE
from tests.support.quantized import FORMATS, STAYS_PACKED, quantized_copy

LORA = {"enable_lora": True, "max_lora_rank": 32}


def cases(every, quick):
    return [pytest.param(each, marks=() if each in quick else pytest.mark.slow) for each in every]


def check_equals_peft(engine, base, folders, twin=None):
    """Run a sequence for each of `folders` at once. None stands for no adapter, whose logprobs must be others."""
    read, prompts = Reader(base), [ids(9 + 7 * number) for number in range(len(folders))]
    pairs = zip(prompts, folders, strict=True)
    outcomes = engine.run([wandering(prompt, 5, adapter=read(folder)) for prompt, folder in pairs])
    plain, worst = PeftOracle(twin or base, None), 0
    for prompt, folder, outcome in zip(prompts, folders, outcomes, strict=True):
        runs = [(prompt, outcome.tokens, outcome.logprobs)]
        worst = max(worst, errors(PeftOracle(twin or base, folder), runs).max())
        assert not folder or errors(plain, runs).max() > 10 * NEAR_TIE
    print(f"largest difference from PEFT: {worst:.1e}")
    assert worst < NEAR_TIE


@pytest.mark.parametrize("name", cases(VARIANTS, ["qwen3-next", "gemma4-e2b", "falcon-40b", "gpt2"]))
def test_every_projection_of_a_family_takes_an_adapter(tmp_path, name):
    base = save_variant(tmp_path / "base", name)
    check_equals_peft(LocalEngine(base, **LORA), base, [save_adapter(base, tmp_path / "adapter"), None])


@pytest.mark.parametrize("name", cases(FORMATS, ["gptq_v2-8-own-orders"]))
def test_an_adapter_is_applied_over_quantized_weights(tiny, tmp_path, name):
    packed, twin, options = quantized_copy(tiny, tmp_path, FORMATS[name])
    engine = LocalEngine(packed, platform=STAYS_PACKED, **LORA | options)
    check_equals_peft(engine, packed, [save_adapter(twin, tmp_path / "adapter"), None], twin)


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    root = tmp_path_factory.mktemp("hybrid")
    base = save_variant(root / "base", "qwen3.5")
    return base, save_kinds(base, root)


@pytest.mark.parametrize("max_loras", [8, 3])
def test_a_batch_mixes_eight_kinds_of_adapter_and_none(hybrid, max_loras):
    base, folders = hybrid
    engine = LocalEngine(base, max_loras=max_loras, max_num_batched_tokens=64, platform={"steps_in_flight": 2}, **LORA)
    check_equals_peft(engine, base, [*folders, None])


def test_a_load_that_runs_out_of_memory_leaves_no_half_of_an_adapter(hybrid, monkeypatch):
    base, folders = hybrid
    engine = LocalEngine(base, max_loras=1, **LORA)
    check_equals_peft(engine, base, folders[:1])
    copy, calls = torch.Tensor.copy_, []

    def fail_once(*arguments, **named):
        calls.extend(named)
        if len(calls) == 10:
            calls.append("failed")
            raise torch.OutOfMemoryError
        return copy(*arguments, **named)

    monkeypatch.setattr(torch.Tensor, "copy_", fail_once)
    check_equals_peft(engine, base, [folders[2], folders[0]])
    assert engine.scheduler.num_retried_steps == 1


@torch.inference_mode()
def test_the_warm_up_reaches_each_kind_of_layer_at_each_size(hybrid, monkeypatch):
    model, seen = LocalEngine(hybrid[0], platform=STAYS_PACKED).engine.runner.model, set()
    add_lora = model.ops.add_lora

    def note(x, out, *rest):
        seen.add((*x.shape, out.shape[1]))
        return add_lora(x, out, *rest)

    monkeypatch.setattr(model.ops, "add_lora", note)
    LoRASlots(model, LoRALimits(2, 8)).warm_up(16)
    shapes = {(64, 200), (64, 64), (64, 384), (128, 64), (64, 272), (136, 64)}
    assert seen == {(rows, *shape) for rows in (1, 8, 16) for shape in shapes}
