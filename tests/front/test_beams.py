"""Beam search and `best_of`."""

import pytest
import torch

from relight import BeamSearchParams, InvalidRequestError, SamplingParams
from tests.support.checkpoints import EOS, ids
from tests.support.metrics import observed

PROMPTS = [ids(length) for length in (1, 15, 33)]
ENDS = list(range(10, 300, 12))  # so many that some beams end early


def check_beams(oracle, output, width, max_tokens, ends, **settings):
    prompt = output.prompt_token_ids
    found = oracle.model.generate(
        torch.tensor([prompt]),
        num_beams=width,
        num_return_sequences=len(output.outputs),
        max_new_tokens=max_tokens,
        do_sample=False,
        eos_token_id=ends,
        pad_token_id=0,
        return_dict_in_generate=True,
        output_scores=True,
        **settings,
    )
    lengths = (found.beam_indices >= 0).sum(1).tolist()
    expected = [beam[len(prompt) :][:length] for beam, length in zip(found.sequences.tolist(), lengths, strict=True)]
    assert [beam.token_ids for beam in output.outputs] == expected
    scores = [
        beam.cumulative_logprob / len(beam.token_ids) ** settings.get("length_penalty", 1) for beam in output.outputs
    ]
    assert scores == pytest.approx(found.sequences_scores.tolist(), abs=1e-3)


@pytest.mark.parametrize("early_stopping", [False, True, "never"])
@pytest.mark.parametrize(("width", "n", "length_penalty"), [(2, 2, 1.0), (4, 3, 0.0), (5, 5, 1.1), (3, 1, -1.0)])
def test_the_beams_are_those_of_transformers(llm, tiny_oracle, width, n, length_penalty, early_stopping):
    settings = {"length_penalty": length_penalty, "early_stopping": early_stopping}
    params = SamplingParams(n=n, best_of=width, use_beam_search=True, max_tokens=20, stop_token_ids=ENDS, **settings)
    outputs = llm.generate(PROMPTS, params, use_tqdm=False)
    for output in outputs:
        check_beams(tiny_oracle, output, width, 20, [EOS, *ENDS], **settings)
    assert "stop" in {beam.finish_reason for output in outputs for beam in output.outputs}
    assert llm.status()["kv"]["held_tokens"] == 0


def test_no_beam_ends_before_min_tokens(llm, tiny_oracle):
    params = SamplingParams(n=3, use_beam_search=True, max_tokens=20, min_tokens=9, stop_token_ids=ENDS)
    for output in llm.generate(PROMPTS, params, use_tqdm=False):
        check_beams(tiny_oracle, output, 3, 20, [EOS, *ENDS], min_new_tokens=9)


def test_the_newer_spelling_gives_the_same_beams_with_their_prompt(llm):
    [old] = llm.generate("The sky", SamplingParams(n=3, use_beam_search=True, temperature=0), use_tqdm=False)
    [new] = llm.beam_search([{"prompt": "The sky"}], BeamSearchParams(beam_width=3, max_tokens=16))
    assert [each.tokens for each in new.sequences] == [old.prompt_token_ids + beam.token_ids for beam in old.outputs]
    assert [each.text for each in new.sequences] == [f"The sky{beam.text}" for beam in old.outputs]
    best = new.sequences[0]
    assert sum(next(iter(each.values())).logprob for each in best.logprobs) == pytest.approx(best.cum_logprob)


def test_a_step_computes_one_token_of_each_beam(llm):
    before = observed(llm.stats()[0], "iteration_tokens_total")["sum"]
    llm.generate(ids(40, 7), SamplingParams(n=4, use_beam_search=True, max_tokens=11, ignore_eos=True), use_tqdm=False)
    assert observed(llm.stats()[0], "iteration_tokens_total")["sum"] - before == 40 + 4 * 10


def test_a_stop_string_ends_a_beam(llm):
    def search(**more):
        params = SamplingParams(n=3, use_beam_search=True, length_penalty=0, **more)
        return llm.generate("The sky", params, use_tqdm=False)[0].outputs

    free = search(max_tokens=4)[0].text
    stop = next(char for char in free if char.isascii())
    [best, *_] = search(stop=stop, max_tokens=30)
    assert (best.text, best.stop_reason) == (free[: free.index(stop)], stop)


def test_an_aborted_search_leaves_nothing_running(llm):
    llm.add_request("beams", ids(9), SamplingParams(n=4, use_beam_search=True, max_tokens=900, ignore_eos=True))
    llm.generate(ids(3), use_tqdm=False)
    llm.abort_request("beams")
    status = llm.status()
    assert (status["running"], status["waiting"], status["kv"]["held_tokens"]) == (0, 0, 0)


def test_best_of_returns_the_likeliest_samples_best_first(llm):
    params = [
        SamplingParams(n=6, seed=1),
        SamplingParams(n=2, best_of=6, seed=1),
        SamplingParams(n=6, best_of=6, seed=1),
    ]
    every, best, all_ranked = llm.generate([ids(9)] * 3, params, use_tqdm=False)
    ranked = sorted(every.outputs, key=lambda sample: -sample.cumulative_logprob)
    assert [(each.index, each.token_ids) for each in best.outputs] == [
        (0, ranked[0].token_ids),
        (1, ranked[1].token_ids),
    ]
    assert [each.token_ids for each in all_ranked.outputs] == [each.token_ids for each in ranked]
    assert [each.index for each in ranked[:2]] != [0, 1]


@pytest.mark.parametrize("given", [{"temperature": 0.5}, {"repetition_penalty": 1.2}, {"best_of": 129}], ids=str)
def test_what_a_search_cannot_honour_is_refused(given):
    with pytest.raises(InvalidRequestError, match=next(iter(given))):
        SamplingParams(use_beam_search=True, **given)
