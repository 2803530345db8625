"""Each feature as what turns it on and what shows that it took part, so that any set of them can be run together."""

import functools
import random
import signal
from collections import Counter

import pytest

from relight import LLM, SamplingParams, StructuredOutputsParams
from tests.support.checkpoints import ids
from tests.support.durable import dying_after
from tests.support.feature_models import NATIVE, OF_THE_MODEL, PICTURES, PLAIN, POSITIONS, has_tower
from tests.support.oracle import Oracle
from tests.support.processes import wait_until
from tests.support.samplings import FEW, SCHEMA
from tests.support.vision import IMAGE, VisionOracle

LENGTH, SAVED_REPORTS = 20, 60
DRAFTING = {"adaptive_drafting": False, "num_speculative_tokens": 3}

# Like a feature of the model, each has several kinds.
OF_THE_ENGINE = {
    "prefix cache": [{"enable_prefix_caching": True}],
    "chunking": [{"max_num_batched_tokens": size} for size in (7, 16, 17)],
    "host tier": [{"swap_space": 0.01, "kv_cache_tokens": 2 * POSITIONS}],
    "tiny cache": [{"kv_cache_tokens": POSITIONS}],
    "drafting": [DRAFTING | {"speculative_model": "ngram", "ngram_prompt_lookup_min": 1}, DRAFTING],
    "a draft head": [DRAFTING],
    "adapters": [{"enable_lora": True, "max_loras": count} for count in (1, 2)],
    "shared prefixes": [{"enable_prefix_caching": True}],
    "the surviving cache": [{"standby": True}],
    "tensor parallelism": [{"tensor_parallel_size": 2}],
    "pipeline parallelism": [{"pipeline_parallel_size": 2}],
    "split serving": [{"prefill_instances": 1}],
    "the fallback": [{"model_impl": "transformers"}],
}
OF_A_REQUEST = {
    "n": [{"n": 3}],
    "beams": [{"use_beam_search": True, "best_of": 3, "temperature": 0, "max_tokens": 10}],
    "grammar": [
        {"structured_outputs": StructuredOutputsParams(**kind)} for kind in ({"json": SCHEMA}, {"regex": ".*"})
    ],
    "thinking budget": [{"thinking_token_budget": size} for size in (0, 3)],
    "logprobs": [{"logprobs": 3, "prompt_logprobs": 1}],
}
AT_THE_START = [*OF_THE_MODEL, *OF_THE_ENGINE]
FEATURES = [*AT_THE_START, *OF_A_REQUEST, "the journal", "kill"]
WITH_NO_SIGN = {*OF_A_REQUEST, "sliding window", "RoPE scaling", "recurrent layers"}  # but for the outputs themselves

# Two that share a beginning, of each length: below the native length, growing past it, and above it.
PROMPTS = [ids(length - 3) + ids(3, turn) for length in (20, NATIVE - 6, 70) for turn in range(2)]
# These run beside the others, with no feature of their own. Their few tokens repeat, so that lookups find drafts.
BYSTANDERS = [ids(length, "bystander") for length in (9, 30, 45, 60, 75, 90)]
BYSTANDING = {"ignore_eos": True, "allowed_token_ids": list(FEW), "max_tokens": 2 * LENGTH}
# Whatever a kill has done, the first is handed over, the second finds its prompt, and the last finds it pushed out.
AFTERWARDS = [ids(40, "again"), ids(40, "again"), ids(POSITIONS - 2, "filler"), ids(40, "again")]
SERVING = "engine", "prefill", "decode"  # the roles of the processes that run steps
MIDWAY = "serving and any(chunk.end > sequence_of(chunk).prompt_len + 4 for chunk in step.chunks)"
# Only whole blocks survive.
PAST_A_BLOCK = "serving and any(chunk.start > max(sequence_of(chunk).prompt_len + 4, 32) for chunk in step.chunks)"


class Subject:
    """An `LLM` with the features that are chosen at the start."""

    def __init__(self, models, hook, features, seed):
        self.features, self._models, self._hook = features, models, hook
        rng = random.Random(f"{seed} {features}")
        kinds = {name: rng.randrange(len(kinds)) if name in features else None for name, kinds in OF_THE_MODEL.items()}
        if "RoPE scaling" in features and {"the fallback", "images"} & set(features):
            kinds["RoPE scaling"] = -1  # YaRN, since they refuse the scalings that depend on a length
        if {"sliding window", "shared prefixes"} <= set(features):
            kinds["images"] = 0  # Gemma 3, since only layers without a window share, and it has both kinds
        folder, self._twin, options, draft, heads, self._placeholder = models.save(*kinds.values())
        options = PLAIN | options | ({"speculative_model": draft} if "drafting" in features else {})
        options |= {"speculative_model": str(rng.choice(heads))} if "a draft head" in features else {}
        options |= _chosen(OF_THE_ENGINE, features, rng)
        if "host tier" in features and {"recurrent layers", "chunking"} & set(features):
            options["kv_cache_tokens"] = POSITIONS  # With more room, hardly a sequence is preempted.
        if {"sliding window", "tiny cache"} <= set(features):  # a window needs less, although a draft model does not
            options["kv_cache_tokens"] = 80 if options.get("speculative_model") != draft else 128
        if set(features) - {"drafting", "a draft head"} == {"chunking"} and len(features) == 2:
            options["max_num_seqs"] = 3  # With more sequences, the decodes leave no tokens for drafts.
        self._has_shared = models.new_folder() / "shared"
        print(folder, options)
        with pytest.MonkeyPatch.context() as patch:
            hook.install(patch)
            patch.setenv("OMP_NUM_THREADS", "1")
            if "shared prefixes" in features:
                patch.setenv("RELIGHT_TEST_SHARING", str(self._has_shared))
            self.llm = LLM(folder, **options)

    def check(self, features, seed):
        """Run requests with these further features, and compare them with the plain path's."""
        rng, llm, features = random.Random(f"{seed} {features}"), self.llm, {*self.features, *features}
        features |= {"kill"} if "the surviving cache" in features else set()
        prompts, params = self._make_requests(features, rng)
        loras, twins = [None] * len(prompts), [self._twin] * len(prompts)
        if "adapters" in features:  # The two that share a beginning take the same one.
            adapters, merged = self._models.save_adapters(self._twin)
            loras[2:8], twins[2:8] = [adapters[number // 2 % 2] for number in range(6)], [merged] * 6
        self._await_engines()
        llm.reset_prefix_cache()
        self._has_shared.unlink(missing_ok=True)
        before = _counts(llm)
        if "kill" in features:
            when = PAST_A_BLOCK if "the surviving cache" in features else MIDWAY
            self._hook.arm(f"disarm(); os.kill({self._choose_victim(rng)}, {signal.SIGKILL.value})", when=when)
        journal = self._models.new_folder() / "journal" if "the journal" in features else None
        call = functools.partial(llm.generate, prompts, params, use_tqdm=False, lora_request=loras, journal=journal)
        with dying_after(SAVED_REPORTS):
            outputs = call()
        signs = {"shared prefixes": self._has_shared.exists()}
        if journal:
            first = _counts(llm) - before
            outputs = call()
            signs["the journal"] = 0 < (_counts(llm) - before - first)["generation_tokens"] < first["generation_tokens"]
        self._await_engines()
        for prompt in map(self._as_text, AFTERWARDS):
            prompts.append(prompt[: llm.engine_info.max_model_len - 2])
            params.append(SamplingParams(temperature=0, max_tokens=2))
            twins.append(self._twin)
            outputs += llm.generate(prompts[-1:], params[-1], use_tqdm=False)

        signs |= _signs(llm, _counts(llm) - before, outputs)
        assert {name for name in features - WITH_NO_SIGN if not signs[name]} == set()
        assert (_counts(llm) - before)["restarts"] == ("kill" in features)
        if "thinking budget" in features and "grammar" not in features:  # which leaves no room for reasoning here
            assert any("</think>" in output.outputs[0].text for output in outputs)
        assert llm.status()["kv"]["held_tokens"] == 0
        for output, twin, prompt, asked in zip(outputs, twins, prompts, params, strict=True):
            _compare(output, self._models.plain(twin, [prompt], asked), twin, prompt, asked)

    def _make_requests(self, features, rng):
        own = {"max_tokens": LENGTH} | _chosen(OF_A_REQUEST, features, rng)
        # A prompt that is scored takes no cached blocks, so only its own samples would share it.
        if "beams" in features or ("shared prefixes" in features and "n" not in features):
            own.pop("prompt_logprobs", None)
        encode = functools.partial(self.llm.get_tokenizer().encode, add_special_tokens=False)
        opener = encode("<think>") * ("thinking budget" in features)
        prompts = [self._as_text(prompt[len(opener) :]) + opener for prompt in PROMPTS]
        if self._placeholder:  # The second two share their picture, and the first two part there.
            for number, picture in enumerate([*PICTURES, PICTURES[0], PICTURES[0]]):
                tokens = prompts[number][:9] + encode(self._placeholder) + prompts[number][12:]
                prompts[number] = {"prompt_token_ids": tokens, "multi_modal_data": {"image": picture}}
        if features == {"recurrent layers", "host tier"}:  # If some end early, too few are preempted.
            own["min_tokens"] = LENGTH
        settings = [own] * len(PROMPTS) + [BYSTANDING] * len(BYSTANDERS)
        if {"beams", "tiny cache"} <= features:  # Beams never grow, but these samples start small and do.
            settings[len(PROMPTS)] = BYSTANDING | {"n": 5, "temperature": 1}
        params = [
            SamplingParams(**{"temperature": number % 2, "seed": rng.getrandbits(32)} | each)
            for number, each in enumerate(settings)
        ]
        return [*prompts, *map(self._as_text, BYSTANDERS)], params

    def _as_text(self, prompt):
        return [token % IMAGE for token in prompt] if self._placeholder else prompt

    def _choose_victim(self, rng):
        processes = self.llm.status()["processes"]
        if "the surviving cache" in self.features:  # The last replica decodes, and so has the most to keep.
            last = max(each["replica"] for each in processes)
            processes = [each for each in processes if each["replica"] == last and each["role"] in SERVING]
        return rng.choice(processes)["pid"]

    def _await_engines(self):
        wait_until(lambda: all(each["ready"] for each in _parts(self.llm.status())), 120)


def _parts(status):
    return status["replicas"] + status["processes"]


def _compare(output, plain, twin, prompt, params):
    assert output.prompt_token_ids == plain.prompt_token_ids
    assert _close(output.prompt_logprobs, plain.prompt_logprobs)
    for sample, expected in zip(output.outputs, plain.outputs, strict=True):
        if sample.token_ids != expected.token_ids and not params.use_beam_search:
            both = output.prompt_token_ids, sample.token_ids, expected.token_ids
            _judge(twin, prompt).check_same_sample(*both, params.temperature, (params.seed or 0) + sample.index)
            continue
        assert (sample.token_ids, sample.text) == (expected.token_ids, expected.text)
        assert sample.finish_reason == expected.finish_reason != "error"
        assert sample.cumulative_logprob == pytest.approx(expected.cumulative_logprob, abs=2e-3)
        assert _close(sample.logprobs, expected.logprobs)


class _SeeingOracle(Oracle):
    def __init__(self, twin, pictures):
        self.logits = functools.partial(VisionOracle(twin).logprobs, pictures=pictures)


def _judge(twin, prompt):
    """Return what tells whether two samples have parted at a near-tie."""
    pictures = [prompt["multi_modal_data"]["image"]] if isinstance(prompt, dict) else []
    return _SeeingOracle(twin, pictures) if has_tower(twin) else Oracle(twin)


def _chosen(table, features, rng):
    return {key: value for name in table if name in features for key, value in rng.choice(table[name]).items()}


def _counts(llm):
    status = llm.status()
    totals = {name: status[name] for name in ("preemptions", "restored_tokens", "restarts")}
    totals["generation_tokens"] = llm.stats()[0].counts["generation_tokens"]
    return Counter(totals | status["speculation"] | status["hand_over"])


def _signs(llm, counts, outputs):
    """Say of each feature whether it has taken part."""
    status, info = llm.status(), llm.engine_info
    ranks = Counter(each["replica"] for each in status["processes"] if each["role"] in SERVING)
    return {
        "images": any(IMAGE in output.prompt_token_ids for output in outputs) and llm.spec.vision,
        "a draft head": counts["draft_tokens"],
        "adapters": any(output.lora_request for output in outputs),
        "the surviving cache": (status["last_recovery"] or {}).get("kept_tokens"),
        "quantization": info.quantization,
        "prefix cache": any(output.num_cached_tokens for output in outputs),
        "chunking": info.max_num_batched_tokens < min(map(len, PROMPTS)),
        "host tier": counts["restored_tokens"],
        "tiny cache": counts["preemptions"],
        "drafting": counts["accepted_tokens"],
        "tensor parallelism": llm.options.tensor_parallel_size > 1 and max(ranks.values()) > 1,
        "pipeline parallelism": llm.options.pipeline_parallel_size > 1 and max(ranks.values()) > 1,
        "split serving": counts["pulls"],
        "the fallback": llm.spec.fallback,
        "kill": counts["restarts"],
    }


def _close(found, expected):
    """Logprobs by position. Alternatives that are nearly tied may change places, so their values are compared."""

    def values(positions):
        return [each.logprob for entries in positions or () for each in (entries or {}).values()]

    return values(found) == pytest.approx(values(expected), abs=1e-3)
