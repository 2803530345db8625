"""Split serving with real processes, on the CPU: the outputs of one process, whichever stage is lost and when."""

import pytest

from relight import LLM, SamplingParams, StartupError
from tests.support.checkpoints import SMOL, ids, save_llama
from tests.support.faults import hit, pid_of
from tests.support.parallel import LENGTH, PARAMS, PROMPTS, check_equals_one_process, generate
from tests.support.processes import wait_until
from tests.support.samplings import blurred_copy
from tests.support.split import IN_DECODE, IN_PREFILL, Counts, check_handed_over, split_llm

slow = pytest.mark.slow
BEFORE_THE_NEXT_READ = """disarm()
def read(*arguments):
    del runner.shard.kv_transfer._read
    {}
    time.sleep(0.5)
    runner.shard.kv_transfer._readers.clear()  # or the dead engine's memory would still be read, and rightly so
    return runner.shard.kv_transfer._read(*arguments)
runner.shard.kv_transfer._read = read"""


class TestOneOfEach:
    @pytest.fixture(scope="class")
    @classmethod
    def llm(cls, tiny, hook):
        with split_llm(tiny, hook, prefill_instances=1, step_timeout=6) as llm:
            yield llm

    def test_the_decode_engine_computes_no_prompt_token(self, llm, tiny):
        assert [each["role"] for each in llm.status()["processes"]] == ["prefill", "decode"]
        check_handed_over(llm, tiny)

    def test_samples_share_one_pull(self, llm):
        counts = Counts(llm)
        params = SamplingParams(n=5, max_tokens=4, ignore_eos=True)
        [output] = llm.generate({"prompt_token_ids": ids(70, "samples")}, params, use_tqdm=False)
        assert [len(sample.token_ids) for sample in output.outputs] == [4] * 5
        assert counts.since() == {
            "prefill": 70 + 4,
            "decode": 5 * 3,
            "pulls": 1,
            "pulled_tokens": 70,
            "failed_pulls": 0,
        }

    @pytest.mark.parametrize("ending", ["length", "stop string", "scored", "beams"])
    def test_what_ends_on_the_prefill_engine_leaves_no_lease(self, llm, ending):
        prompt = {"prompt_token_ids": ids(40, "ending")}
        [whole] = llm.generate(prompt, SamplingParams(temperature=0, allowed_token_ids=[97]), use_tqdm=False)
        given = {
            "length": {"max_tokens": 1},
            "stop string": {"allowed_token_ids": [97], "stop": whole.outputs[0].text[0]},
            "scored": {"max_tokens": 1, "prompt_logprobs": 1},
            "beams": {"use_beam_search": True, "n": 2, "max_tokens": 3},
        }
        counts = Counts(llm)
        llm.generate(prompt, SamplingParams(temperature=0, **given[ending]), use_tqdm=False)
        assert llm.status()["kv"]["held_tokens"] == 0
        # The output thread matches a stop string, and the decode engine may have begun by then.
        assert ending == "stop string" or counts.since()["decode"] == 0

    def test_metrics_say_when_the_kv_was_pulled(self, llm):
        [output] = llm.generate({"prompt_token_ids": ids(50, "times")}, use_tqdm=False)
        times = output.metrics
        assert times.first_token_time < times.hand_over_start_time < times.hand_over_end_time < times.token_times[1]

    @pytest.mark.parametrize(
        ("role", "moment"),
        [
            pytest.param("prefill", "before", marks=slow),
            ("prefill", "during"),
            pytest.param("prefill", "after", marks=slow),
            pytest.param("decode", "before", marks=slow),
            ("decode", "during"),
            pytest.param("decode", "after", marks=slow),
        ],
    )
    def test_a_killed_stage_loses_no_request_and_no_block(self, llm, tiny, hook, role, moment):
        wait_until(lambda: all(each["ready"] for each in llm.status()["replicas"]))
        llm.reset_prefix_cache()
        replica = int(role == "decode")
        counts, restarts, pid = Counts(llm), llm.status()["restarts"], pid_of(llm, role, replica=replica)
        kill = f"os.kill({pid}, signal.SIGKILL)"
        if moment == "before":
            hook.arm(f"disarm(); {kill}", when=f"{IN_PREFILL} and step.kv.offered")
        elif moment == "after":
            hook.arm(f"disarm(); {kill}", when=f"{IN_DECODE} and any(chunk.end > 100 for chunk in step.chunks)")
        else:  # with blocks taken on both sides, and the first piece about to be read
            hook.arm(BEFORE_THE_NEXT_READ.format(kill), when=f"{IN_DECODE} and step.kv.pulls")
        check_equals_one_process(generate(llm), tiny)
        status = llm.status()
        assert (status["restarts"] - restarts, status["quarantined"], status["kv"]["held_tokens"]) == (1, 0, 0)
        if (role, moment) == ("prefill", "during"):
            assert counts.since()["failed_pulls"] > 0
        wait_until(lambda: all(each["ready"] for each in llm.status()["replicas"]))
        assert pid_of(llm, role, replica=replica) != pid
        check_handed_over(llm, tiny)


@slow
def test_a_request_that_crashes_either_stage_fails_alone(tiny, hook):
    poison = ids(33, "poison")
    with split_llm(tiny, hook, prefill_instances=1, standby=True) as llm:
        hook.arm(
            "os._exit(1)",
            when=f"serving and any(c.end > 40 and sequence_of(c).tokens[:33] == {poison} for c in step.chunks)",
        )
        prompts = [{"prompt_token_ids": prompt} for prompt in (*PROMPTS, poison)]
        *outputs, failed = llm.generate(prompts, [*PARAMS, PARAMS[0]], use_tqdm=False)
        hook.disarm()
        check_equals_one_process(outputs, tiny)
        assert "keeps crashing the engine" in failed.outputs[0].stop_reason
        assert (llm.status()["quarantined"], llm.status()["kv"]["held_tokens"]) == (1, 0)
        wait_until(lambda: all(each["ready"] for each in llm.status()["replicas"]))
        check_handed_over(llm, tiny)


@slow
def test_a_frozen_prefill_engine_is_replaced_and_its_prompts_go_on(tiny, hook):
    with split_llm(tiny, hook, prefill_instances=1, step_timeout=2, prefill_max_num_batched_tokens=40) as llm:
        hook.arm(
            "disarm(); os.kill(os.getpid(), signal.SIGSTOP)", when=f"{IN_PREFILL} and engine.scheduler.connector.busy"
        )
        check_equals_one_process(generate(llm), tiny)
        assert (llm.status()["restarts"], llm.status()["kv"]["held_tokens"]) == (1, 0)


@slow
def test_a_prefill_engine_decodes_until_a_decode_engine_is_back(tiny, hook):
    with split_llm(tiny, hook, decode_instances=1) as llm:
        hook.arm("time.sleep(0.02)", when=IN_PREFILL)
        counts = Counts(llm)
        params = SamplingParams(temperature=0, max_tokens=900, ignore_eos=True)
        hit(llm, "decode", replica=1)
        [output] = llm.generate({"prompt_token_ids": ids(30)}, params, use_tqdm=False)
        hook.disarm()
        since = counts.since()
        assert len(output.outputs[0].token_ids) == 900
        assert since["prefill"] > 30 + 10
        assert since["decode"] > 10
        assert (since["pulls"], since["pulled_tokens"] + since["decode"]) == (1, 30 + 899)


@pytest.mark.parametrize(
    "layout",
    [
        pytest.param({"tensor_parallel_size": 2, "prefill_instances": 1}, marks=slow),
        pytest.param({"prefill_tensor_parallel_size": 2, "decode_pipeline_parallel_size": 2}, marks=slow),
        pytest.param({"prefill_pipeline_parallel_size": 2, "decode_tensor_parallel_size": 2}, marks=slow),
        pytest.param({"prefill_instances": 2, "decode_instances": 2}, marks=slow),
        pytest.param(  # on which DistServe waits for ever
            {
                f"{stage}_{kind}_parallel_size": 2
                for stage in ("context", "decoding")
                for kind in ("tensor", "pipeline")
            },
            marks=slow,
        ),
    ],
    ids=lambda layout: " ".join(layout),
)
def test_layouts_may_differ(tiny, hook, layout):
    with split_llm(tiny, hook, **layout) as llm:
        check_handed_over(llm, tiny)


@slow
def test_ranks_that_hold_the_same_kv_head(tmp_path, hook):
    folder = save_llama(tmp_path, num_key_value_heads=1)
    with split_llm(folder, hook, prefill_tensor_parallel_size=2, decode_tensor_parallel_size=3) as llm:
        check_handed_over(llm, folder)


@slow
def test_the_decode_engine_drafts(tiny, tmp_path, hook):
    drafting = {"speculative_model": blurred_copy(tiny, tmp_path / "draft"), "adaptive_drafting": False}
    with split_llm(tiny, hook, prefill_instances=1, **drafting) as llm:
        check_equals_one_process(generate(llm), tiny)
        status = llm.status()
    assert status["speculation"]["accepted_tokens"]
    assert status["hand_over"] == {"pulls": 6, "pulled_tokens": sum(map(len, PROMPTS)), "failed_pulls": 0}


@slow
def test_a_full_decode_stage_holds_the_prefill_stage_back_and_nothing_is_computed_twice(tiny, hook):
    """The last lease is held for longer than its period."""
    sizes = {"kv_cache_tokens": 256, "decode_max_num_seqs": 1, "step_timeout": 1.5}
    with split_llm(tiny, hook, **sizes) as llm:
        hook.arm("time.sleep(0.02)", when=IN_DECODE)
        counts, prompts = Counts(llm), [{"prompt_token_ids": ids(60, number)} for number in range(10)]
        outputs = llm.generate(prompts, SamplingParams(max_tokens=LENGTH, ignore_eos=True), use_tqdm=False)
        hook.disarm()
        since = counts.since()
    assert (since["prefill"], since["decode"], since["failed_pulls"]) == (600, 10 * (LENGTH - 1), 0)
    assert outputs[-1].metrics.first_scheduled_time > outputs[3].metrics.finished_time
    assert outputs[-1].metrics.hand_over_start_time - outputs[-1].metrics.first_token_time > 1.5


@slow
def test_a_real_model(smol_oracle, hook):
    prompts = ["The capital of France is", "def fibonacci(n):" * 9]
    with split_llm(SMOL, hook, decode_tensor_parallel_size=3, kv_cache_tokens=256) as llm:
        smol_oracle.check_outputs(llm.generate(prompts, SamplingParams(temperature=0, logprobs=0), use_tqdm=False))
        assert llm.status()["hand_over"]["pulls"] == 2


def test_a_stages_impossible_split_is_refused_by_its_name():
    with pytest.raises(StartupError, match=r"^decode_tensor_parallel_size 2 .* 1, 3, 9$"):
        LLM(SMOL, decoding_tensor_parallel_size=2)
