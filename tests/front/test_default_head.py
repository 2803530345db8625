"""A checkpoint's MTP head drafts by default, and never keeps a model from starting."""

import logging
from types import SimpleNamespace

import psutil
import pytest

from relight import LLM, SamplingParams, StartupError
from relight.core.options import EngineOptions
from relight.front.checkpoint.default_head import cost_of_default_head, with_default_head
from tests.support.checkpoints import edited_copy, ids
from tests.support.durable import dying_after
from tests.support.engines import describe
from tests.support.families import save_variant
from tests.support.heads import save_with_mtp

SMALL = {"device": "cpu", "skip_tokenizer_init": True, "kv_cache_tokens": 1024}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_with_mtp(tmp_path_factory.mktemp("mtp"))


def chosen(folder, **given):
    options, spec, notices = with_default_head(*describe(folder, given))
    return options.speculative_model, options.max_drafts, bool(spec.draft), notices


def test_the_head_drafts_unless_the_options_say_otherwise(folder):
    assert chosen(folder) == chosen(folder, tensor_parallel_size=2) == ("mtp", 3, True, [])
    assert chosen(folder, num_speculative_tokens=0) == (None, 0, False, [])
    assert chosen(folder, speculative_model="ngram") == ("ngram", 4, False, [])


def test_the_tensors_decide_and_without_weights_the_config(folder, tiny, tmp_path):
    fine_tune = save_variant(tmp_path / "fine-tune", "qwen3.5", mtp_num_hidden_layers=1)
    undeclared = edited_copy(folder, tmp_path / "undeclared", mtp_num_hidden_layers=None)
    on, off = ("mtp", 3, True, []), (None, 0, False, [])
    assert (chosen(fine_tune), chosen(undeclared), chosen(tiny)) == (off, on, off)
    assert (chosen(fine_tune, load_format="dummy"), chosen(undeclared, load_format="dummy")) == (on, off)


def test_with_pipeline_stages_it_is_left_off_with_a_notice(folder):
    *choice, [notice] = chosen(folder, pipeline_parallel_size=2)
    assert choice == [None, 0, False]
    assert notice.startswith("nothing is drafted: ")
    assert "pipeline_parallel_size 2" in notice


def generate(llm):
    [output] = llm.generate(
        {"prompt_token_ids": ids(20)}, SamplingParams(temperature=0, max_tokens=40, ignore_eos=True)
    )
    return output.outputs[0].token_ids, llm.status()["speculation"]["drafts"]


def test_a_head_that_does_not_load_costs_only_the_drafts(folder, tmp_path, caplog):
    damaged = edited_copy(folder, tmp_path, tensors=lambda tensors: tensors.pop("mtp.norm.weight"))
    with caplog.at_level(logging.INFO, "relight"), LLM(damaged, **SMALL) as llm:
        tokens, drafts = generate(llm)
    assert (len(tokens), drafts, llm.options.max_drafts) == (40, 0, 0)
    assert "the start with the model's MTP head failed" in caplog.text
    assert "lacks mtp.norm.weight" in caplog.text


@pytest.mark.slow
def test_a_fault_of_the_model_is_raised_as_its_own_and_leaves_no_child(folder, tmp_path, caplog):
    damaged = edited_copy(folder, tmp_path, tensors=lambda tensors: tensors.pop("model.norm.weight"))
    before = set(psutil.Process().children(recursive=True))
    with pytest.raises(StartupError, match=r"^the checkpoint in .* lacks model.norm.weight"):
        LLM(damaged, standby=True, **SMALL)
    assert caplog.text.count("Starting again without drafts") == 1
    assert set(psutil.Process().children(recursive=True)) <= before


def test_a_lowered_length_limit_is_blamed_on_the_head_only_if_nobody_asked_for_it(folder):
    def notices(length, **given):
        options, spec = describe(folder, {"kv_cache_tokens": None} | given)
        asked = EngineOptions(str(folder), **given)
        return cost_of_default_head(asked, with_default_head(options, spec)[1], SimpleNamespace(max_model_len=length))

    assert "--num-speculative-tokens 0" in notices(100)[0]
    assert notices(100, max_model_len=100) == notices(100, kv_cache_tokens=100) == []
    assert notices(100, speculative_model="mtp") == notices(100, num_speculative_tokens=0) == []


@pytest.mark.slow
def test_a_head_that_was_asked_for_must_load(folder, tmp_path):
    damaged = edited_copy(folder, tmp_path, tensors=lambda tensors: tensors.pop("mtp.norm.weight"))
    with pytest.raises(StartupError, match=r"^cannot use the model's MTP head: .* lacks mtp.norm.weight"):
        LLM(damaged, num_speculative_tokens=2, **SMALL)


@pytest.mark.slow
@pytest.mark.parametrize("standby", [False, True])
def test_an_llm_drafts_by_default_and_says_so(folder, caplog, standby):
    with caplog.at_level(logging.INFO, "relight"), LLM(folder, standby=standby, **SMALL) as llm:
        tokens, drafts = generate(llm)
    assert "drafts of up to 3 tokens by its MTP head" in caplog.text
    assert drafts > 0
    with LLM(folder, num_speculative_tokens=0, **SMALL) as llm:
        assert generate(llm) == (tokens, 0)


@pytest.mark.slow
@pytest.mark.parametrize("drafter", [{"num_speculative_tokens": 0}, {"speculative_model": "ngram"}], ids=str)
def test_a_journal_that_began_with_the_head_goes_on_with_any_drafter(folder, tmp_path, drafter):
    def run(llm):
        params = SamplingParams(n=2, max_tokens=40, ignore_eos=True)
        [output] = llm.generate({"prompt_token_ids": ids(20)}, params, use_tqdm=False, journal=tmp_path / "journal")
        return [each.token_ids for each in output.outputs], llm.stats()[0].counts["generation_tokens"]

    with LLM(folder, **SMALL) as llm, dying_after(30):
        expected, _ = run(llm)
        assert llm.status()["speculation"]["drafts"]
    with LLM(folder, **SMALL, **drafter) as llm:
        assert run(llm) == (expected, 50)
