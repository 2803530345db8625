"""Translates the options of vLLM and DistServe that are not Relight's own. None is passed over in silence.

An option with no effect is a row of `UNUSED_OPTIONS`, from which its flag, its keyword and its notice follow.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

from relight.core.declared import declared_options
from relight.core.errors import StartupError
from relight.core.options import EngineOptions
from relight.dropin import speculative


class Unused(NamedTuple):
    """An option that has no effect here. Any value is accepted, with `why` as a notice.

    If `only` is given, those values describe what Relight does anyway, and the others are refused for that reason.
    """

    type: type
    why: str
    only: tuple[object, ...] | None = None
    is_flag: bool = True  # False for a keyword alone, whose flag is the server's


class Resolved(NamedTuple):
    options: EngineOptions
    notices: list[str]  # one for each given option of `UNUSED_OPTIONS` that takes any value


def _each(names: str, unused: Unused) -> dict[str, Unused]:
    return dict.fromkeys(names.split(), unused)


DISTSERVE = {  # its names for the options of split serving
    f"{their_stage}_{theirs}": f"{our_stage}_{ours}"
    for their_stage, our_stage in [("context", "prefill"), ("decoding", "decode")]
    for theirs, ours in [
        ("tensor_parallel_size", "tensor_parallel_size"),
        ("pipeline_parallel_size", "pipeline_parallel_size"),
        ("max_batch_size", "max_num_seqs"),
        ("max_tokens_per_batch", "max_num_batched_tokens"),
    ]
}
ACCEPTANCE = "a drafted token is kept only if the model picks it too"
UNUSED_OPTIONS = {
    "engine_use_ray": Unused(bool, "the engine always has a process of its own"),
    "disable_custom_all_reduce": Unused(bool, "the all-reduce always uses NCCL or gloo"),
    "speculative_draft_tensor_parallel_size": Unused(int, "a draft model always runs whole on rank 0"),
    "use_v2_block_manager": Unused(bool, "there is one block pool"),
    "max_num_blocks_per_req": Unused(int, "max_model_len is the one limit on a sequence"),
    **_each("max_seq_len_to_capture max_context_len_to_capture", Unused(int, "graphs serve sequences of any length")),
    "num_scheduler_steps": Unused(int, "scheduling always overlaps with the step before"),
    "async_scheduling": Unused(bool, "scheduling always overlaps with the step before"),
    "enable_chunked_prefill": Unused(bool, "prompts are always computed in chunks of max_num_batched_tokens"),
    "preemption_mode": Unused(str, "blocks are swapped while swap_space has room, and otherwise computed again"),
    **_each(
        "scheduling_policy context_sched_policy decoding_sched_policy",
        Unused(str, "requests go by priority, and then by arrival"),
    ),
    "guided_decoding_backend": Unused(str, "structured output always uses llguidance"),
    "disable_log_requests": Unused(bool, "requests are logged only with enable_log_requests"),
    "disable_uvicorn_access_log": Unused(bool, "there is no access log"),
    "uvicorn_log_level": Unused(str, "the HTTP server logs only its warnings"),
    "enable_auto_tool_choice": Unused(bool, "tool calls always work"),
    "enable_prompt_tokens_details": Unused(bool, "usage always has the cached tokens"),
    "max_lora_rank": Unused(int, "LoRA is not supported"),
    "served_model_name": Unused(str, "only the server has names for its model", is_flag=False),
    "tokenizer_mode": Unused(str, "the checkpoint's fast tokenizer is the only kind", ("auto", "hf")),
    "chat_template_content_format": Unused(str, "templates get content as a string", ("auto", "string")),
    "task": Unused(str, "Relight only generates text", ("auto", "generate")),
    "enable_lora": Unused(bool, "LoRA is not supported", (False,)),
    "cpu_offload_gb": Unused(float, "the weights stay on the device", (0,)),
    "speculative_disable_mqa_scorer": Unused(bool, "a draft is always verified as one run of tokens"),
    "disable_logprobs_during_spec_decoding": Unused(bool, "logprobs are the same with drafting and without"),
    "spec_decoding_acceptance_method": Unused(str, ACCEPTANCE),
    "typical_acceptance_sampler_posterior_threshold": Unused(float, ACCEPTANCE),
    "typical_acceptance_sampler_posterior_alpha": Unused(float, ACCEPTANCE),
}
RENAMED_OPTIONS = {"kv_offloading_size": "swap_space"} | DISTSERVE
# Each of these is another way to set one of Relight's options, and has this type.
SYNONYMS: dict[str, type] = {
    "use_dummy_weights": bool,
    "kv_offloading_size": float,
    "rope_scaling": dict,
    "worker_use_ray": bool,
    **dict.fromkeys(DISTSERVE, int),
    **speculative.SPELLINGS,
}


def refuse_unknown(owner: str, names: Iterable[str]) -> None:
    """Raise a `TypeError` for keywords that are no option in any spelling. `owner` names the class in the message."""
    known = {option.name for option in declared_options(EngineOptions)} | {*UNUSED_OPTIONS, *SYNONYMS}
    if unknown := set(names) - known:
        raise TypeError(f"{owner} has no option {', '.join(map(repr, sorted(unknown)))}")


def resolve(model: str, given: dict[str, Any]) -> Resolved:
    """Check options that are given in any spelling, and return them as the engine takes them."""
    options, notices = {}, []
    for name, value in respell(given).items():
        unused = UNUSED_OPTIONS.get(name)
        if unused is None:
            options[name] = value
        elif unused.only is None:
            notices.append(f"{name} has no effect: {unused.why}")
        elif value not in unused.only:
            raise StartupError(f"{name} cannot be {value!r}: {unused.why}")
    return Resolved(EngineOptions(model, **options), notices)


def respell(given: dict[str, Any]) -> dict[str, Any]:
    """Return the same options, with each of `SYNONYMS` replaced by Relight's own. Refuse two that disagree."""
    options = speculative.respell(given)
    if options.pop("use_dummy_weights", False):
        if options.get("load_format", "auto") not in ("auto", "dummy"):
            raise StartupError("use_dummy_weights is another way to say load_format 'dummy'; give one of them")
        options["load_format"] = "dummy"
    if options.pop("worker_use_ray", False) and options.setdefault("distributed_executor_backend", "ray") != "ray":
        raise StartupError("worker_use_ray is another way to say distributed_executor_backend 'ray'; give one of them")
    for theirs, ours in RENAMED_OPTIONS.items():
        value = options.pop(theirs, None)
        if value is not None and options.setdefault(ours, value) != value:
            raise StartupError(f"{theirs} is another name for {ours}; give one of them")
    scaling = options.pop("rope_scaling", None)
    if scaling is not None:
        options["hf_overrides"] = {"rope_scaling": scaling, **options.get("hf_overrides", {})}
        if options["hf_overrides"]["rope_scaling"] != scaling:
            raise StartupError("rope_scaling is given both by itself and in hf_overrides, and they differ; give one")
    return options
