"""Real processes that are killed within an image and during a reply give the outputs of one that is left alone."""

import functools

import pytest

from relight import LLM, SamplingParams, StructuredOutputsParams
from tests.support.heads import add_tensors, mtp_tensors
from tests.support.pictures import image_part, text_part
from tests.support.processes import wait_until
from tests.support.split import split_llm
from tests.support.vision import draw, save_vision_variant

pytestmark = pytest.mark.slow

CAT, DOG = draw(88, 72, 1), draw(40, 90, 2)
QUESTIONS = [([CAT], "What is it?"), ([CAT], "And where?"), ([DOG, CAT], "Compare them."), ([], "Hello there")]
CHATS = [[{"role": "user", "content": [*map(image_part, own), text_part(text)]}] for own, text in QUESTIONS]
COMMON = {"max_tokens": 30, "temperature": 6.0, "logprobs": 1}
PARAMS = [
    SamplingParams(**COMMON, seed=0, ignore_eos=True, n=2),
    SamplingParams(**COMMON, seed=1, structured_outputs=StructuredOutputsParams(regex="[a-z ]{40}")),
    SamplingParams(**COMMON, seed=2, ignore_eos=True, prompt_logprobs=0),
    SamplingParams(**COMMON, seed=3, ignore_eos=True),
]
WITH_AN_IMAGE = "serving and any(chunk.images and chunk.images.spans for chunk in step.chunks)"
MID_REPLY = "serving and any(c.images and c.end > sequence_of(c).prompt_len + 8 for c in step.chunks)"
MTP = {"speculative_model": "mtp", "adaptive_drafting": False}


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    @functools.cache
    def folder_and_outputs(name):
        folder = save_vision_variant(tmp_path_factory.mktemp("vision"), name)
        if name == "qwen3.5":
            add_tensors(folder, mtp_tensors(folder))
        with LLM(folder, device="cpu", num_speculative_tokens=0, enable_prefix_caching=False) as llm:
            return folder, llm.chat(CHATS, PARAMS, use_tqdm=False)

    return folder_and_outputs


def logprobs(positions):
    return [each.logprob for entries in positions or () for each in (entries or {}).values()]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen3.5", MTP | {"standby": True}),
        ("qwen3.5", MTP | {"tensor_parallel_size": 2}),
        ("qwen3.5", MTP | {"prefill_instances": 1}),
        ("gemma4", {"standby": True}),
        ("gemma4", {"prefill_pipeline_parallel_size": 2, "speculative_model": "ngram"}),
    ],
)
def test_across_a_sigkill(plain, hook, name, options):
    folder, expected = plain(name)
    with split_llm(folder, hook, max_num_batched_tokens=47, kv_cache_tokens=8192, **options) as llm:
        for num_kills, moment in enumerate([WITH_AN_IMAGE, MID_REPLY], 1):
            wait_until(lambda: all(each["ready"] for each in llm.status()["processes"]), 120)
            llm.reset_prefix_cache()
            hook.arm("disarm(); os.kill(os.getpid(), signal.SIGKILL)", when=moment)
            outputs = llm.chat(CHATS, PARAMS, use_tqdm=False)
            assert llm.status()["restarts"] == num_kills
            for output, other in zip(outputs, expected, strict=True):
                assert logprobs(output.prompt_logprobs) == pytest.approx(logprobs(other.prompt_logprobs), abs=1e-3)
                for sample, wanted in zip(output.outputs, other.outputs, strict=True):
                    assert sample.token_ids == wanted.token_ids
                    assert logprobs(sample.logprobs) == pytest.approx(logprobs(wanted.logprobs), abs=1e-3)
        status = llm.status()
    assert (status["hand_over"]["pulls"] > 0) == llm.options.is_split
    assert status["speculation"]["accepted_tokens"] > 0 or name != "qwen3.5"
