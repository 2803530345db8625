"""Each feature as what turns it on and what shows that it took part, so that any set of them can be run together."""

import functools
import random
import signal
from collections import Counter

import pytest

from relight import LLM, SamplingParams, StructuredOutputsParams
from tests.support.checkpoints import REASONING_TEMPLATE, byte_level_tokenizer, edited_copy, ids
from tests.support.families import hybrid, save_variant
from tests.support.oracle import GeneratingOracle, Oracle
from tests.support.processes import wait_until
from tests.support.quantized import FORMATS, MATRIX, quantized_copy
from tests.support.samplings import FEW, SCHEMA, blurred_copy

POSITIONS, NATIVE, LENGTH = 192, 48, 20
PLAIN = {"device": "cpu", "enable_prefix_caching": False, "kv_cache_tokens": 8192, "max_num_batched_tokens": 2048}
PLAIN |= {"chat_template": REASONING_TEMPLATE}
SCALED = {"rope_theta": 1e4, "factor": 4.0}
LONG_FACTORS = {"short_factor": [1.0] * 8, "long_factor": [1.0 + 0.5 * index for index in range(8)]}
TRAINED = SCALED | {"original_max_position_embeddings": NATIVE}
# A state is no larger than a block or two, so that a tiny cache runs several sequences, and has to preempt them.
SMALL_STATES = hybrid("FLF", 2, 2, 16, 32) | {"hidden_size": 96, "intermediate_size": 160}
DRAFTING = {"adaptive_drafting": False, "num_speculative_tokens": 3}

# Each has several kinds, of which the seed chooses one.
OF_THE_MODEL = {
    "sliding window": [{"architectures": ["MistralForCausalLM"], "model_type": "mistral", "sliding_window": 21}],
    "RoPE scaling": [
        {"max_position_embeddings": NATIVE, "rope_parameters": SCALED | {"rope_type": "dynamic"}},
        {"rope_parameters": TRAINED | LONG_FACTORS | {"rope_type": "longrope"}},
        {"rope_parameters": TRAINED | {"rope_type": "yarn"}},
    ],
    "recurrent layers": ["qwen3.5"],
    "quantization": ["gptq-4-act-order", "awq", "w4a16", "compressed-fp8-block", "fp8-at-load"],
}
OF_THE_ENGINE = {
    "prefix cache": [{"enable_prefix_caching": True}],
    "chunking": [{"max_num_batched_tokens": size} for size in (7, 16, 17)],
    "host tier": [{"swap_space": 0.01, "kv_cache_tokens": 2 * POSITIONS}],
    "tiny cache": [{"kv_cache_tokens": POSITIONS}],
    "drafting": [DRAFTING | {"speculative_model": "ngram", "ngram_prompt_lookup_min": 1}, DRAFTING],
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
FEATURES = [*AT_THE_START, *OF_A_REQUEST, "kill"]

# Two that share a beginning, of each length: below the native length, growing past it, and above it.
PROMPTS = [ids(length - 3) + ids(3, turn) for length in (20, NATIVE - 6, 70) for turn in range(2)]
# These run beside the others, with no feature of their own. Their few tokens repeat, so that lookups find drafts.
BYSTANDERS = [ids(length, "bystander") for length in (9, 30, 45, 60, 75, 90)]
BYSTANDING = {"ignore_eos": True, "allowed_token_ids": list(FEW), "max_tokens": 2 * LENGTH}
# Whatever a kill has done, the first is handed over, the second finds its prompt, and the last finds it pushed out.
AFTERWARDS = [ids(40, "again"), ids(40, "again"), ids(POSITIONS - 2, "filler"), ids(40, "again")]
MIDWAY = "serving and any(chunk.end > sequence_of(chunk).prompt_len + 4 for chunk in step.chunks)"


class Models:
    """Checkpoints, and the plain path for each: one process, dense weights, room to spare and a request at a time."""

    def __init__(self, tiny, folders):
        self._tiny, self._folders, self._plain = tiny, folders, {}
        self.save = functools.cache(self._save)

    def _save(self, window, rope, recurrent, format):
        """Each argument is the number of a kind, or None. Returns the folder, its dense twin, a draft and options."""
        settings = {"max_position_embeddings": POSITIONS}
        for name, kind in ("sliding window", window), ("RoPE scaling", rope):
            settings |= {} if kind is None else OF_THE_MODEL[name][kind]
        root, base = self._folders.mktemp("model"), self._tiny
        if recurrent is not None:
            base = save_variant(root / "base", OF_THE_MODEL["recurrent layers"][recurrent], **SMALL_STATES)
            byte_level_tokenizer().save_pretrained(base)
            if rope is not None:
                settings["rope_parameters"] = settings["rope_parameters"] | {"partial_rotary_factor": 0.5}
        dense = edited_copy(base, root / "dense", **settings)
        draft = blurred_copy(dense, root / "draft") if recurrent is None else "ngram"  # a draft cannot be recurrent
        if format is None:
            return dense, dense, draft, {}
        chosen = FORMATS[OF_THE_MODEL["quantization"][format]]

        def choose(module):  # DeltaNet's narrow gates stay dense, as in published checkpoints and in FP8 at load
            return MATRIX.fullmatch(f"{module}.weight") and not module.endswith(("in_proj_a", "in_proj_b")) and chosen

        packed, twin, options = quantized_copy(dense, root, chosen, choose=choose)
        return packed, twin, draft, options | {"tokenizer": self._tiny}

    def plain(self, twin, prompt, params):
        if twin not in self._plain:
            self.close()
            self._plain = {twin: LLM(twin, tokenizer=self._tiny, **PLAIN)}
            self._check_against_transformers(twin)
        return self._plain[twin].generate(prompt, params, use_tqdm=False)[0]

    def close(self):
        for llm in self._plain.values():
            llm.close()

    def _check_against_transformers(self, twin):
        """A feature of the model is on in the plain path too, so that has to be right by another judge."""
        params = SamplingParams(temperature=0, logprobs=0, ignore_eos=True, max_tokens=10)
        GeneratingOracle(twin).check_outputs(self._plain[twin].generate(PROMPTS[::2], params, use_tqdm=False))


class Subject:
    """An `LLM` with the features that are chosen at the start."""

    def __init__(self, models, hook, features, seed):
        self.features, self._models, self._hook = features, models, hook
        rng = random.Random(f"{seed} {features}")
        kinds = {name: rng.randrange(len(kinds)) if name in features else None for name, kinds in OF_THE_MODEL.items()}
        if {"the fallback", "RoPE scaling"} <= set(features):
            kinds["RoPE scaling"] = -1  # YaRN, since it refuses the scalings that depend on a length
        folder, self._twin, draft, options = models.save(*kinds.values())
        options = PLAIN | options | ({"speculative_model": draft} if "drafting" in features else {})
        options |= _chosen(OF_THE_ENGINE, features, rng)
        if "host tier" in features and {"recurrent layers", "chunking"} & set(features):
            options["kv_cache_tokens"] = POSITIONS  # With more room, hardly a sequence is preempted.
        if {"sliding window", "tiny cache"} <= set(features):  # a window needs less, although a draft model does not
            options["kv_cache_tokens"] = 80 if options.get("speculative_model") != draft else 128
        if set(features) == {"chunking", "drafting"}:  # With more sequences, the decodes leave no tokens for drafts.
            options["max_num_seqs"] = 3
        print(folder, options)
        with pytest.MonkeyPatch.context() as patch:
            hook.install(patch)
            patch.setenv("OMP_NUM_THREADS", "1")
            self.llm = LLM(folder, **options)

    def check(self, features, seed):
        """Run requests with these further features, and compare them with the plain path's."""
        rng, llm, features = random.Random(f"{seed} {features}"), self.llm, {*self.features, *features}
        own = {"max_tokens": LENGTH} | _chosen(OF_A_REQUEST, features, rng)
        if "beams" in features:
            own.pop("prompt_logprobs", None)
        opener = llm.get_tokenizer().encode("<think>", add_special_tokens=False) * ("thinking budget" in features)
        prompts = [prompt[len(opener) :] + opener for prompt in PROMPTS] + BYSTANDERS
        settings = [own] * len(PROMPTS) + [BYSTANDING] * len(BYSTANDERS)
        if {"beams", "tiny cache"} <= features:  # Beams never grow, but these samples start small and do.
            settings[len(PROMPTS)] = BYSTANDING | {"n": 5, "temperature": 1}
        params = [
            SamplingParams(**{"temperature": number % 2, "seed": rng.getrandbits(32)} | each)
            for number, each in enumerate(settings)
        ]
        self._await_engines()
        llm.reset_prefix_cache()
        before = _counts(llm)
        if "kill" in features:
            victim = rng.choice(llm.status()["processes"])["pid"]
            self._hook.arm(f"disarm(); os.kill({victim}, {signal.SIGKILL.value})", when=MIDWAY)
        outputs = llm.generate(prompts, params, use_tqdm=False)
        self._await_engines()
        for prompt in AFTERWARDS:
            params.append(SamplingParams(temperature=0, max_tokens=2))
            outputs += llm.generate(prompt, params[-1], use_tqdm=False)

        assert _took_part(llm, _counts(llm) - before, outputs) >= features - {*OF_A_REQUEST, *list(OF_THE_MODEL)[:3]}
        assert (_counts(llm) - before)["restarts"] == ("kill" in features)
        if "thinking budget" in features and "grammar" not in features:  # which leaves no room for reasoning here
            assert any("</think>" in output.outputs[0].text for output in outputs)
        assert llm.status()["kv"]["held_tokens"] == 0
        for output, asked in zip(outputs, params, strict=True):
            self._compare(output, self._models.plain(self._twin, output.prompt_token_ids, asked), asked)

    def _await_engines(self):
        wait_until(lambda: all(replica["ready"] for replica in self.llm.status()["replicas"]), 120)

    def _compare(self, output, plain, params):
        assert _close(output.prompt_logprobs, plain.prompt_logprobs)
        for sample, expected in zip(output.outputs, plain.outputs, strict=True):
            if sample.token_ids != expected.token_ids and not params.use_beam_search:
                both = output.prompt_token_ids, sample.token_ids, expected.token_ids
                noise = params.temperature, (params.seed or 0) + sample.index
                Oracle(self._twin).check_same_sample(*both, *noise)
                continue
            assert (sample.token_ids, sample.text) == (expected.token_ids, expected.text)
            assert sample.finish_reason == expected.finish_reason != "error"
            assert sample.cumulative_logprob == pytest.approx(expected.cumulative_logprob, abs=2e-3)
            assert _close(sample.logprobs, expected.logprobs)


def _chosen(table, features, rng):
    return {key: value for name in table if name in features for key, value in rng.choice(table[name]).items()}


def _counts(llm):
    status = llm.status()
    totals = {name: status[name] for name in ("preemptions", "restored_tokens", "restarts")}
    return Counter(totals | status["speculation"] | status["hand_over"])


def _took_part(llm, counts, outputs):
    ranks, info = Counter(each["replica"] for each in llm.status()["processes"]), llm.engine_info
    signs = {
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
    return {name for name, sign in signs.items() if sign}


def _close(found, expected):
    """Logprobs by position. Alternatives that are nearly tied may change places, so their values are compared."""

    def values(positions):
        return [each.logprob for entries in positions or () for each in (entries or {}).values()]

    return values(found) == pytest.approx(values(expected), abs=1e-3)
