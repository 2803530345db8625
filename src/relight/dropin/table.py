"""What Relight does with each option of vLLM 0.36, of its earlier releases and of DistServe.

A row gives the flag, the keyword and the line in the log. An option is *honoured* if Relight can do what it asks. It
gets a *notice* if it tunes machinery that Relight lacks, so that replies and access are the same without it. It is
*refused* if it asks for something that is missing, unless it has vLLM's default. An option that only tunes such a
missing feature gets a notice, since the feature's own switch is refused.

Relight's own options have a row only where vLLM takes more values than they do.
"""

from relight.core.options import MTP, NGRAM
from relight.dropin import values
from relight.dropin.rules import (
    ByKey,
    ByValue,
    Implies,
    Lowers,
    Notice,
    OneOf,
    Overrides,
    Refused,
    Row,
    Rule,
    SameAs,
    Satisfied,
    Sets,
    SetsKey,
    each,
    noticed,
    refused,
)

# fmt: off
ACCEPTANCE = "a drafted token is kept only if the model picks it too"
COHERE = "there are no Cohere routes"
COMPILING = "nothing goes through torch.compile, and the sizes of CUDA graphs follow from the limits on a step"
DRAFT_RANK = "a draft model runs whole on rank 0, and a head is sharded as the model is"
ENCODER = "each engine runs the vision tower in one way, as a part of its steps"
EXPERTS = "every expert is sharded by tensor parallelism, and none is placed on a rank of its own"
FROM_THE_TEMPLATE = "leave the flag out, and the format is picked from the chat template"
GRAMMARS = "structured output always uses llguidance"
KERNELS = "Relight picks among its own kernels"
LOADING = "the weights are read by Relight's own loader"
LOG_FORMAT = "the log goes to standard error, as --log-format says"
LORA = "adapters have one form on the device, and fit every projection of the language model but its experts"
MACHINES = "one front runs all ranks and replicas; for several machines, use --distributed-executor-backend ray"
METRICS = "the metrics and the line of statistics are fixed"
OFFLOADING = "the weights stay on the device"
PARSER_PLUGINS = f"there are no plugins; {FROM_THE_TEMPLATE}"
PREPROCESSING = "the front preprocesses images on the CPU, and sends each to an engine once"
PROFILING = "there is no built-in profiler"
PROXY = "put a proxy in front of the server"
SLEEP = "there is no sleep mode"
STATES = "recurrent states share the KV cache's pool, and no option says where they are kept"
VIDEO = "video and audio are not supported"
WHITESPACE = "no setting holds for the whole server; give disable_any_whitespace in a request's structured_outputs"

IMAGE_LIMIT = ByKey(
    {
        "count": SetsKey("limit_mm_per_prompt", "image"),
        **each("width height", Notice("memory is planned for the largest image that the processor makes")),
    },
    expand=values.media_limit,
)
LOGGING_KEYS = {"log_level": SameAs("log_level"), **each("configure_logging pylogging_config_file", Notice(LOG_FORMAT))}
MISTRAL_FILES = Notice("Relight reads the checkpoint's Hugging Face config and weights")
NO_ADDITIONAL_PROPERTIES = Refused("a schema is enforced as it is written; set additionalProperties there", (False,))
NO_GRAPHS = Implies("enforce_eager", True)
SPEC_METHOD = ByValue(
    {
        **each(f"{NGRAM} [{NGRAM}] ngram_gpu", Implies("spec_method", NGRAM)),
        **each(f"{MTP} qwen3_next_mtp qwen3_5_mtp", Implies("spec_method", MTP)),
        **each("draft_model dflash gemma4_mtp", Sets("spec_method")),
    },
    Refused(f"this speculative method is not supported; use {MTP!r}, 'dflash', {NGRAM!r} or 'draft_model'"),
)

SPECULATIVE_CONFIG = ByKey({
    "method": SPEC_METHOD,  # It comes first, since another method's keys are unknown too.
    "model": SameAs("speculative_model"),
    "num_speculative_tokens": Sets("num_speculative_tokens"),
    "adaptive": Sets("adaptive_drafting"),
    "quantization": Sets("speculative_model_quantization"),
    "revision": Sets("speculative_model_revision"),
    "max_model_len": Sets("speculative_max_model_len"),
    "disable_by_batch_size": Sets("speculative_disable_by_batch_size"),
    "prompt_lookup_max": Sets("ngram_prompt_lookup_max"),
    "prompt_lookup_min": Sets("ngram_prompt_lookup_min"),
    "disable_logprobs": SameAs("disable_logprobs_during_spec_decoding"),
    "disable_mqa_scorer": SameAs("speculative_disable_mqa_scorer"),
    "code_revision": SameAs("code_revision"),
    "subfolder": Refused("a draft model must be at the top of its repository; give its folder as the model"),
    "rejection_sample_method": ByValue(each("standard block", Notice(ACCEPTANCE)), Refused(ACCEPTANCE)),
    **each(
        "acceptance_method draft_sample_method draft_temperature_scale synthetic_acceptance_rates "
        "synthetic_acceptance_length fly_window_size fly_entropy_threshold fly_entropy_top_k",
        Notice(ACCEPTANCE),
    ),
    **each(
        "draft_tensor_parallel_size tensor_parallel_size draft_decode_context_parallel_size draft_enable_eplb "
        "use_local_argmax_reduction",
        Notice(DRAFT_RANK),
    ),
    **each("attention_backend moe_backend", Notice(KERNELS)),
    **each(
        "enforce_eager kv_cache_dtype draft_load_config draft_lm_head_quantization",
        Notice("a drafter is loaded and run with the model's own settings"),
    ),
    **each(
        "num_speculative_tokens_per_batch_size enable_adaptive_verification",
        Notice("adaptive_drafting chooses the number of drafts in each step"),
    ),
    **each(
        "parallel_drafting index_share_for_mtp_iteration prefill_skip_draft_verification prefill_context_kv_only "
        "dspark_draft_topk xpress_topc speculator_options suffix_decoding_max_tree_depth "
        "suffix_decoding_max_cached_requests suffix_decoding_corpus_tokens suffix_decoding_max_spec_factor "
        "suffix_decoding_min_token_prob",
        Notice("the kind of drafter alone decides how drafts are made"),
    ),
})

# Each of these is a flag of every command that loads a model, and a keyword of `LLM`.
ENGINE_OPTIONS: dict[str, Row] = {
    # The model and its files
    "hf_token": Row(str, ByValue(
        {True: Satisfied(), False: Notice("HF_TOKEN or the saved login is used where there is one")}, Sets("hf_token")
    )),
    "load_format": Row(str, ByValue(
        {
            "hf": Satisfied(),
            "mistral": MISTRAL_FILES,
            **each("fastsafetensors instanttensor npcache runai_streamer", Notice(LOADING)),
        },
        OneOf("load_format", "give a checkpoint in Hugging Face's format"),
    )),
    "config_format": Row(str, ByValue(
        {"mistral": MISTRAL_FILES}, Refused("only Hugging Face's config.json is read", ("auto", "hf"))
    ), "auto"),
    "quantization": Row(str, ByValue(
        {
            "fp8_per_channel": Implies("quantization", "fp8"),
            **each("auto_awq auto_gptq moe_wna16", Notice("a quantized checkpoint is recognized from its config")),
        },
        OneOf("quantization", "other formats, such as MXFP8 and Quark's, are not supported"),
    )),
    "tokenizer_mode": Row(str, ByValue(
        each("mistral slow", Notice("the checkpoint's tokenizer and chat template are used, tekken.json included")),
        Refused("the checkpoint's own tokenizer and chat template are the only kind", ("auto", "hf")),
    ), "auto"),
    "chat_template_content_format": Row(str, Refused("templates get content as a string", ("auto", "string")), "auto"),
    "model_impl": Row(str, ByValue(
        {"vllm": Implies("model_impl", "relight")}, OneOf("model_impl", "vllm is another name for relight")
    )),
    "rope_scaling": Row(dict, Overrides("rope_scaling")),
    "rope_theta": Row(float, Overrides("rope_theta")),
    "use_dummy_weights": Row(bool, ByValue({True: Implies("load_format", "dummy")}, Satisfied())),
    **noticed("a checkpoint's model code is never run", code_revision=str),
    **noticed("no format is deprecated", allow_deprecated_quantization=bool),
    **noticed(
        LOADING,
        safetensors_load_strategy=str, safetensors_prefetch_num_threads=int, safetensors_prefetch_block_size=int,
        model_loader_extra_config=dict, ignore_patterns=list, use_tqdm_on_load=bool, release_weight_page_cache=bool,
        pt_load_map_location=object, shuffle_safetensors_files=bool, max_parallel_loading_workers=int,
    ),
    **refused("the config is read from the model's folder; --hf-overrides changes it", hf_config_path=str),
    **refused("--quantization fp8 is the only way to quantize at load", quantization_config=dict),
    **refused("sliding windows always apply; --max-model-len limits the length", disable_sliding_window=False),
    **refused("weights are not exchanged with other engines", model_share_config=dict, weight_transfer_config=dict),
    **refused("diffusion models are not supported", diffusion_config=dict),
    **noticed("no family with n-gram embeddings is supported", engram_config=dict),
    **refused(
        "Relight loads no plugins, and none of its classes can be replaced",
        model_class_overrides=dict, logits_processors=list, io_processor_plugin=str, worker_cls="auto",
        worker_extension_cls=str, scheduler_cls=str,
    ),
    **noticed("Relight loads no plugins for a platform", additional_config=dict),
    **refused(OFFLOADING, cpu_offload_gb=0.0, offload_group_size=0),
    **noticed(
        OFFLOADING,
        offload_backend=str, cpu_offload_params=list, offload_num_in_group=int, offload_prefetch_step=int,
        offload_params=list,
    ),
    **refused(SLEEP, enable_sleep_mode=False, checkpoint_prepare_on_startup=False),
    **noticed(
        SLEEP,
        sleep_mode_backend=str, sleep_mode_offload_cudagraph=bool, sleep_preserve_parameter_names=list,
        enable_cumem_allocator=bool, enable_nccl_comm_suspend=bool,
    ),

    # Pooling
    "task": Row(str, ByValue(
        {
            "generate": Implies("runner", "generate"),
            **each("embed embedding", Implies("convert", "embed")),
            "classify": Implies("convert", "classify"),
            "score": Implies("runner", "pooling"),
        },
        Refused("the tasks are generate, embed, classify and score", ("auto",)),
    ), "auto"),
    "runner": Row(str, OneOf("runner", "a draft model is given as speculative_model"), "auto"),
    "override_pooler_config": Row(dict, Sets("pooler_config")),

    # Images, video and audio
    "limit_mm_per_prompt": Row(object, ByKey(
        {"image": IMAGE_LIMIT}, Refused(f"{VIDEO}, so their limits must be 0", (0, {"count": 0})), values.media_limits
    )),
    "allowed_local_media_path": Row(str, ByValue({"": Satisfied()}, Sets("allowed_local_media_path"))),
    "disable_mm_preprocessor_cache": Row(bool, ByValue({False: Satisfied()}, Implies("mm_processor_cache_gb", 0))),
    "media_io_kwargs": Row(dict, ByKey(each("video audio", Notice(VIDEO)), Refused("an image has one way to be read"))),
    **refused("an image is given as a picture, and not as embeddings", enable_mm_embeds=False),
    **refused(ENCODER, mm_encoder_only=False, ec_transfer_config=dict, ec_events_config=dict),
    **noticed(VIDEO, video_pruning_rate=float, video_pruning_method=str),
    **noticed("an image always stands where its part does in a message", interleave_mm_strings=bool),
    **noticed(
        PREPROCESSING,
        mm_processor_cache_type=str, mm_hasher_algorithm=str, mm_shm_cache_max_object_size_mb=int,
        mm_shm_cache_buffer_name=str, mm_tensor_ipc=str, mm_processor_device=str, mm_ipc_gpu_memory_gb=float,
        mm_device_do_normalize=bool, enable_shm_tensor_arena=bool,
    ),
    **noticed(
        ENCODER,
        mm_encoder_tp_mode=str, mm_encoder_attn_backend=str, mm_encoder_attn_dtype=str, mm_encoder_fp8_scale_path=str,
        mm_encoder_fp8_scale_save_path=str, mm_encoder_fp8_scale_save_margin=float,
        mm_encoder_fp8_scale_save_every_wrap=bool, skip_mm_profiling=bool, disable_chunked_mm_input=bool,
        encoder_cache_size=int, ec_manager_config=dict, enable_multimodal_encoder_data_parallel=bool,
    ),

    # LoRA
    **refused(LORA, enable_tower_connector_lora=False, default_mm_loras=dict),
    **refused("an adapter is always applied whole", lora_target_modules=list),
    **noticed(
        LORA,
        max_expert_lora_rank=int, lora_split_k_reduction=str, lora_dtype=str, fully_sharded_loras=bool,
        enable_lora_embedding_modules=bool, specialize_active_lora=bool, enable_mixed_moe_lora_format=bool,
        enable_moe_shared_loras=bool, max_lora_cls_labels=int, lora_extra_vocab_size=int, enable_lora_bias=bool,
    ),

    # Sampling, structured output and reasoning
    **refused("logprobs are always those of the model's raw logits", logprobs_mode="raw_logprobs"),
    **refused("a prompt is text or token ids, never embeddings", enable_prompt_embeds=False),
    **refused("no token is banned for the whole server; give logit_bias in a request", masked_token_ids=list),
    **refused("a reply cannot be forced; prompt_logprobs scores a given text", enable_trace_replay=False),
    **refused("text is not watermarked", watermark_config=dict),
    **refused(
        "a reply has neither the routed experts nor the sampling mask",
        enable_return_routed_experts=False, return_sampling_mask=False, aux_output_config=dict,
    ),
    **noticed("the sampler has one kind of noise, which follows from the seed", use_fp64_gumbel=bool),
    **noticed(GRAMMARS, guided_decoding_backend=str, guided_decoding_disable_fallback=bool),
    **refused(WHITESPACE, guided_decoding_disable_any_whitespace=False),
    "guided_decoding_disable_additional_properties": Row(bool, NO_ADDITIONAL_PROPERTIES, False),
    **refused(PARSER_PLUGINS, reasoning_parser_plugin=str),
    "structured_outputs_config": Row(dict, ByKey({
        "backend": Notice(GRAMMARS),
        "reasoning_parser": SameAs("reasoning_parser"),
        "reasoning_parser_plugin": Refused(PARSER_PLUGINS),
        "disable_any_whitespace": Refused(WHITESPACE, (False,)),
        "disable_additional_properties": NO_ADDITIONAL_PROPERTIES,
        "enable_in_reasoning": Refused("a grammar constrains the answer, and never the reasoning", (False,)),
    })),
    "reasoning_config": Row(dict, ByKey({
        "reasoning_parser": SameAs("reasoning_parser"),
        **each("reasoning_start_str reasoning_end_str", ByValue(
            each("<think> </think>", Notice("the markers of reasoning are those of the reply's format")),
            Refused("the markers of reasoning are those of the reply's format, and cannot be replaced"),
        )),
    })),

    # Kernels and CUDA graphs
    "optimization_level": Row(str, ByValue({0: NO_GRAPHS, "0": NO_GRAPHS}, Notice(COMPILING))),
    "compilation_config": Row(object, ByKey(
        {"cudagraph_mode": ByValue({0: NO_GRAPHS, **each("NONE none", NO_GRAPHS)}, Notice(COMPILING))},
        Notice(COMPILING),
        values.compilation_config,
    )),
    "attention_config": Row(dict, ByKey(
        {"use_non_causal": Refused("attention is always causal", (False,))}, Notice(KERNELS)
    )),
    **noticed(COMPILING, cudagraph_capture_sizes=list, max_cudagraph_capture_size=int, cuda_graph_sizes=list),
    **noticed("graphs serve sequences of any length", max_seq_len_to_capture=int, max_context_len_to_capture=int),
    **noticed(
        KERNELS,
        attention_backend=str, moe_backend=str, linear_backend=str, sparse_indexer_topk_backend=str, monokernel=bool,
        kernel_config=dict, ir_op_priority=dict, enable_flashinfer_autotune=bool, disable_cascade_attn=bool,
        gdn_prefill_backend=str, kda_prefill_backend=str, kda_decode_backend=str, mamba_backend=str,
        mamba_ssu_algorithm=str, mamba_prefill_backend=str, use_replayssm=bool, replayssm_buffer_len=int,
    ),

    # The KV cache and recurrent states
    "kv_cache_dtype": Row(str, ByValue(
        {"bfloat16": Implies("dtype", "bfloat16"), "float16": Implies("dtype", "float16")},
        OneOf("kv_cache_dtype", "fp8 is the narrowest type that the cache takes"),
    )),
    "kv_offloading_size": Row(float, Sets("swap_space")),
    "mamba_cache_dtype": Row(str, ByValue(
        {"auto": Satisfied()}, Notice("a recurrent state is in float32, and its recent inputs have the model's type")
    ), "auto"),
    "mamba_ssm_cache_dtype": Row(str, ByValue(
        each("auto float32", Satisfied()), Notice("a recurrent state is always in float32")
    ), "auto"),
    **noticed(
        "a recurrent state is always in float32",
        enable_mamba_cache_stochastic_rounding=bool, mamba_cache_philox_rounds=int,
    ),
    **noticed(STATES, mamba_block_size=int, mamba_cache_mode=str, enable_mamba_shared_prefix_checkpoint=bool),
    **noticed(
        "the prefix cache has one hash, and chooses the positions that it keeps",
        prefix_caching_hash_algo=str, prefix_cache_retention_interval=int, prefix_match_unit=int,
        swa_bounded_replay=bool,
    ),
    **noticed(
        "there is one block pool",
        use_v2_block_manager=bool, disable_hybrid_kv_cache_manager=bool, enable_extensible_kv_cache=bool,
    ),
    **noticed("no family that shares KV between layers is supported", kv_sharing_fast_prefill=bool),
    **noticed("an FP8 cache uses the checkpoint's scales, where it has them", calculate_kv_scales=bool),
    **refused("the cache is sized by --kv-cache-tokens or --kv-cache-memory-bytes", num_gpu_blocks_override=int),
    **refused("all layers have one type of cache", kv_cache_dtype_skip_layers=list),
    **refused("LMCache is not supported; --swap-space keeps blocks in host memory", kv_offloading_backend="native"),
    **refused("the cache publishes no events", kv_events_config=dict),
    **refused(
        "KV connectors are not supported; --prefill-instances splits serving, and --swap-space offloads blocks",
        kv_transfer_config=dict,
    ),
    **noticed("KV connectors are not supported", max_num_inflight_kv_loads=int, max_async_kv_loads_per_step=int),

    # Scheduling
    "max_num_active_seqs": Row(int, Lowers("max_num_seqs")),
    "max_num_scheduled_tokens": Row(int, Lowers("max_num_batched_tokens")),
    "performance_mode": Row(str, ByValue(
        {"interactivity": Implies("interactive", True), "throughput": Implies("interactive", False)},
        Refused("the modes are 'balanced', 'interactivity' and 'throughput'", ("balanced",)),
    ), "balanced"),
    **refused("the queue is bounded in requests, by --max-num-queued-reqs", max_num_queued_tokens=int),
    **noticed("max_model_len is the one limit on a sequence", max_num_blocks_per_req=int),
    **noticed(
        "scheduling always overlaps with the step before",
        async_scheduling=bool, async_scheduling_depth=int, num_scheduler_steps=int, disable_async_output_proc=bool,
    ),
    **noticed(
        "prompts are always computed in chunks of max_num_batched_tokens",
        enable_chunked_prefill=bool, long_prefill_token_threshold=int, long_prefill_token_threshold_adaptive=bool,
        max_num_partial_prefills=int, max_long_partial_prefills=int, pp_microbatch_min_tokens=int,
    ),
    **noticed(
        "requests go by priority, and then by arrival",
        scheduling_policy=str, context_sched_policy=str, decoding_sched_policy=str, cache_aware_admission_window=int,
        cache_aware_admission_threshold=float,
    ),
    **noticed(
        "a prompt starts as soon as the cache and the step have room for it",
        scheduler_reserve_full_isl=bool, watermark=float, prefill_schedule_interval=int, enable_prefill_hold=bool,
        prefill_hold_ttft_weight=float, prefill_hold_max_wait=float, scheduler_delay_factor=float,
        num_lookahead_slots=int,
    ),
    **noticed("blocks are swapped while swap_space has room, and otherwise computed again", preemption_mode=str),
    **noticed("tokens are streamed as they come", stream_interval=int, multi_step_stream_outputs=bool),
    **noticed("the front sizes its own threads", renderer_num_workers=int),

    # Speculative decoding
    "speculative_config": Row(dict, SPECULATIVE_CONFIG),
    "speculative_model": Row(str, Sets("speculative_model", values.drafter)),
    "spec_model": Row(str, SameAs("speculative_model")),
    "spec_tokens": Row(int, Sets("num_speculative_tokens")),
    "spec_method": Row(str, SPEC_METHOD),
    **noticed(DRAFT_RANK, speculative_draft_tensor_parallel_size=int),
    **noticed("a draft is always verified as one run of tokens", speculative_disable_mqa_scorer=bool),
    **noticed("logprobs are the same with drafting and without", disable_logprobs_during_spec_decoding=bool),
    **noticed(
        ACCEPTANCE,
        spec_decoding_acceptance_method=str, typical_acceptance_sampler_posterior_threshold=float,
        typical_acceptance_sampler_posterior_alpha=float,
    ),

    # Ranks, replicas and machines
    "distributed_executor_backend": Row(str, OneOf("distributed_executor_backend", "it always starts its own ranks")),
    "worker_use_ray": Row(bool, ByValue({True: Implies("distributed_executor_backend", "ray")}, Satisfied())),
    "data_parallel_backend": Row(str, ByValue(
        {"ray": Implies("distributed_executor_backend", "ray")}, Refused("the backends are 'mp' and 'ray'", ("mp",))
    ), "mp"),
    **{  # DistServe's names for the options of split serving
        f"{their_stage}_{theirs}": Row(int, Sets(f"{our_stage}_{ours}"))
        for their_stage, our_stage in [("context", "prefill"), ("decoding", "decode")]
        for theirs, ours in [
            ("tensor_parallel_size", "tensor_parallel_size"),
            ("pipeline_parallel_size", "pipeline_parallel_size"),
            ("max_batch_size", "max_num_seqs"),
            ("max_tokens_per_batch", "max_num_batched_tokens"),
        ]
    },
    **refused("set CUDA_VISIBLE_DEVICES to choose the GPUs", device_ids=str),
    **refused(
        MACHINES,
        nnodes=1, node_rank=0, data_parallel_rank=int, data_parallel_start_rank=int, data_parallel_size_local=int,
        data_parallel_hybrid_lb=False, data_parallel_external_lb=False, data_parallel_multi_port_external_lb=False,
    ),
    **noticed(
        "the front connects the ranks and the replicas",
        master_addr=str, master_port=int, data_parallel_address=str, data_parallel_rpc_port=int,
        data_parallel_coordinator_startup_timeout_seconds=int, dp_sync_interval=int,
        disable_nccl_for_dp_synchronization=bool,
    ),
    **noticed(
        "a stalled engine is always replaced, after --step-timeout",
        distributed_timeout_seconds=int, cpu_distributed_timeout_seconds=int, enable_fault_tolerance=bool,
        fault_tolerance_config=dict, watchdog_config=dict,
    ),
    **noticed(
        "ranks divide the heads and the layers, and never a sequence or a batch",
        decode_context_parallel_size=int, prefill_context_parallel_size=int, dcp_comm_backend=str,
        dcp_q_replicate=bool, dcp_kv_cache_interleave_size=int, cp_kv_cache_interleave_size=int, enable_hc_sp=bool,
        enable_batch_sharded_sampling=bool, enable_dbo=bool, ubatch_size=int, dbo_decode_token_threshold=int,
        dbo_prefill_token_threshold=int, dbo_schedule=str,
    ),
    **noticed(
        EXPERTS,
        enable_expert_parallel=bool, enable_ep_weight_filter=bool, all2all_backend=str, all2all_timeout_seconds=int,
        enable_eplb=bool, eplb_config=dict, expert_placement_strategy=str, num_redundant_experts=int,
        eplb_window_size=int, eplb_step_interval=int, eplb_log_balancedness=bool,
    ),
    **refused("the number of replicas is fixed at the start", enable_elastic_ep=False),
    **noticed("the number of replicas is fixed at the start", elastic_ep_max_dp_size=int),
    **noticed("ranks are not bound to NUMA nodes", numa_bind=bool, numa_bind_nodes=list, numa_bind_cpus=list),
    **noticed("the engine always has a process of its own", engine_use_ray=bool),
    **noticed("the all-reduce always uses NCCL or gloo", disable_custom_all_reduce=bool),

    # Logs, metrics and traces
    "log_level": Row(str, Sets("log_level", values.log_level)),
    "logging_config": Row(dict, ByKey({
        **LOGGING_KEYS, "formatter": Refused("only `relight serve` and `run-batch` can log JSON", ("text",))
    })),
    **noticed("a trace always has spans for the queue, the prefill and the decode", collect_detailed_traces=list),
    **refused(PROFILING, profiler_config=dict, ray_workers_use_nsight=False),
    **noticed(PROFILING, enable_layerwise_nvtx_tracing=bool, jit_monitor_mode=str, jit_monitor_verbose=bool),
    **refused("a reply has no metrics of drafting; /metrics has the totals", per_request_spec_decode_metrics="none"),
    **noticed(
        METRICS,
        show_hidden_metrics_for_version=str, kv_cache_metrics=bool, kv_cache_metrics_sample=float,
        custom_histogram_buckets=dict, cudagraph_metrics=bool, enable_mfu_metrics=bool,
        enable_logging_iteration_details=bool, aggregate_engine_logging=bool,
    ),
    **noticed("an unknown VLLM_ variable is named in the log", fail_on_environ_validation=bool),
    **noticed("requests are logged only with enable_log_requests", disable_log_requests=bool),
    **noticed("it concerns only the server", disable_uvicorn_access_log=bool, uvicorn_log_level=str),
    **noticed("tool calls always work", enable_auto_tool_choice=bool),
    **noticed("usage always has the cached tokens", enable_prompt_tokens_details=bool),
}

# These rows are for keywords of `LLM` alone. A flag of the same name is Relight's own, or is in `SERVER_FLAGS`.
KEYWORDS: dict[str, Row] = {
    "dtype": Row(str, Sets("dtype", values.dtype)),
    **noticed(
        "it concerns only the server",
        served_model_name=str, reasoning_parser=str, max_num_queued_reqs=int, shutdown_timeout=int, tokens_only=bool,
    ),
    **refused("the weights are read from the model's folder", model_weights=str),
    **refused("give chat_template by itself", chat_template_config=dict),
    **noticed(KERNELS, mamba_config=dict),
    **noticed(METRICS, enable_mm_processor_stats=bool),
    **noticed("there is one front", _api_process_count=int, _api_process_rank=int),
}

# These are flags of `relight serve` alone.
SERVER_FLAGS: dict[str, Row] = {
    "tool_call_parser": Row(str, ByValue({"": Satisfied()}, OneOf("tool_call_parser", FROM_THE_TEMPLATE))),
    "reasoning_parser": Row(str, ByValue({"": Satisfied()}, OneOf("reasoning_parser", FROM_THE_TEMPLATE))),
    **refused(PARSER_PLUGINS, tool_parser_plugin=str),
    **refused("the server runs no tools itself", tool_server=str),
    **refused("a request's tool_choice and each tool's strict say what is enforced", tool_strict_level="auto"),
    **refused("a request's tools are always in its prompt", exclude_tools_when_tool_choice_none=False),
    **refused(
        "the reasoning effort is given to each chat template in its own terms, and cannot be mapped otherwise",
        reasoning_effort_map=dict, anthropic_disabled_thinking_effort="auto",
    ),
    **noticed("reasoning is always split off a reply", enable_reasoning=bool),
    **refused(PREPROCESSING, mm_tensor_refs_config=dict),
    **refused("--mm-processor-kwargs holds for every request", trust_request_mm_kwargs=False),
    **noticed("no model with a vector for each token is supported", enable_flash_late_interaction=bool),
    **noticed(COHERE, cohere_is_reasoning_model=bool, cohere_format=str),
    **refused(
        "vLLM's routes and fields for disaggregation are not served; /v1/completions takes token ids",
        tokens_only=False, enable_scale_out=False, enable_prompt_token_ids=False,
    ),
    "enable_server_load_tracking": Row(bool, ByValue({True: Satisfied()}, Notice("/load is always served"))),
    **refused("a reply has no timings; /metrics has them", enable_per_request_metrics=False),
    **refused("a reply has no system_fingerprint", fingerprint_value=str),
    **noticed("a reply has no system_fingerprint", fingerprint_mode=str),
    "enable_request_id_headers": Row(bool, ByValue({True: Satisfied()}, Notice("every reply has an X-Request-Id"))),
    **noticed("a silent stream always gets a comment every 10 s", sse_keep_alive_interval=int),
    **noticed(
        "the limits on a request's head and on /tokenize are fixed, and --max-body-bytes limits its body",
        h11_max_incomplete_event_size=int, h11_max_header_count=int, max_tokenize_tokens=int,
    ),

    # Access
    **refused("the server speaks only HTTP, over TCP", uds=str, grpc=False, grpc_port=int),
    **refused(f"client certificates are not checked; {PROXY}, or use --api-key", ssl_ca_certs=str, ssl_cert_reqs=0),
    **refused(
        f"TLS has Python's default ciphers and the certificate of the start; {PROXY}",
        ssl_ciphers=str, enable_ssl_refresh=False,
    ),
    **refused(
        f"CORS allows every method and header, and no credentials; {PROXY}",
        allowed_methods=["*"], allowed_headers=["*"], allow_credentials=False,
    ),
    **refused(f"Relight loads no middleware; {PROXY}", middleware=list),
    **noticed("Relight loads no plugins", endpoint_plugin_stop_timeout=int),
    **refused("/docs and /openapi.json are always served; --api-key guards them", disable_fastapi_docs=False),
    **noticed("the page /docs always takes its scripts from the web", enable_offline_docs=bool),

    # Processes and logs
    **refused(MACHINES, headless=False, headless_client_handshake_address=str),
    **noticed(
        "one front serves all replicas",
        api_server_count=int, disable_frontend_multiprocessing=bool, data_parallel_supervisor_port=int,
        dp_supervisor_probe_interval_s=float, dp_supervisor_probe_timeout_s=float,
        dp_supervisor_probe_failure_threshold=int,
    ),
    **refused("replies are never logged", enable_log_outputs=False),
    **noticed("replies are never logged", enable_log_deltas=bool),
    "logging_config": Row(dict, ByKey({**LOGGING_KEYS, "formatter": OneOf("log_format", "it has no other formats")})),
    "disable_uvicorn_access_log": Row(bool, Sets("disable_uvicorn_access_log")),
    "uvicorn_log_level": Row(str, ByValue(
        each("warning error critical", Implies("disable_uvicorn_access_log", True)),
        Notice("the HTTP server logs its warnings and the access log; --log-level DEBUG adds the probes"),
    )),
    **noticed(LOG_FORMAT, log_error_stack=bool),
}

OTHER_FLAG_NAMES = {
    "api_server_count": "-asc",
    "attention_config": "-ac",
    "compilation_config": "-cc",
    "data_parallel_address": "-dpa",
    "data_parallel_backend": "-dpb",
    "data_parallel_external_lb": "-dpe",
    "data_parallel_hybrid_lb": "-dph",
    "data_parallel_multi_port_external_lb": "-dpm",
    "data_parallel_rank": "-dpn",
    "data_parallel_rpc_port": "-dpp",
    "data_parallel_size": "-dp",
    "data_parallel_size_local": "-dpl",
    "data_parallel_start_rank": "-dpr",
    "decode_context_parallel_size": "-dcp",
    "diffusion_config": "-dc",
    "enable_expert_parallel": "-ep",
    "gpu_memory_utilization": "--device-memory-utilization",
    "nnodes": "-n",
    "node_rank": "-r",
    "optimization_level": "-O",
    "pipeline_parallel_size": "-pp",
    "prefill_context_parallel_size": "-pcp",
    "quantization": "-q",
    "speculative_config": "-sc",
    "speculative_draft_tensor_parallel_size": "-spec-draft-tp",
    "tensor_parallel_size": "-tp",
}

# A variable's name lacks `VLLM_` here. The first pattern that matches counts, and the rule gets the value in lower
# case. A flag or a keyword wins over a variable.
OFF = "0", "false"
VARIABLES: dict[str, Rule] = {
    "LOGGING_LEVEL": Sets("log_level", values.log_level),
    "USE_MODELSCOPE": Refused("ModelScope is not supported; download the model, and give its folder", OFF),
    "MODEL_REDIRECT_PATH": Refused("names of models are not redirected; give the model's folder"),
    "DP_SIZE": Refused(MACHINES, ("1",)),
    "ALLOW_LONG_MAX_MODEL_LEN": Notice("a length past the model's positions needs a RoPE scaling, and nothing else"),
    "BATCH_INVARIANT": Notice("batch invariance is always on where the card and the format allow it"),
    "CPU_KVCACHE_SPACE": Notice("--kv-cache-memory-bytes sizes the cache"),
    "PP_LAYER_PARTITION": Notice("Relight divides the layers among the stages"),
    **each("NO_USAGE_STATS DO_NOT_TRACK USAGE_*", Notice("Relight sends no usage statistics")),
    **each("USE_V1 USE_V2_MODEL_RUNNER V1_* USE_RUST_* RUST_*", Notice("Relight has one engine and one front")),
    **each(
        "WORKER_MULTIPROC_METHOD ENABLE_V1_MULTIPROCESSING ALLOW_INSECURE_SERIALIZATION RPC_BASE_PATH MQ_* MSGPACK_*",
        Notice("the engine always has a process of its own"),
    ),
    **each(
        "EXECUTE_MODEL_TIMEOUT_SECONDS ENGINE_*_TIMEOUT_S RPC_TIMEOUT WORKER_SHUTDOWN_TIMEOUT_SECONDS "
        "KEEP_ALIVE_ON_ENGINE_DEATH",
        Notice("a stalled engine is always replaced, after --step-timeout"),
    ),
    **each("CONFIGURE_LOGGING LOGGING_* LOG_* DISABLE_LOG_LOGO DEBUG_*", Notice(LOG_FORMAT)),
    **each("TRACE_FUNCTION *PROFILING TORCH_PROFILER_*", Notice(PROFILING)),
    **each("HOST_IP PORT DP_* RAY_* SKIP_P2P_CHECK", Notice("the front connects the ranks and the replicas")),
    **each("*NCCL* ALLREDUCE_*", Notice("the all-reduce always uses NCCL or gloo")),
    **each("NIXL_* MOONCAKE_* P2P_*", Notice("KV connectors are not supported")),
    **each("DEEPEP* MORI_* ELASTIC_EP_* ALL2ALL_BACKEND", Notice(EXPERTS)),
    **each("LORA_*", Notice("an adapter is loaded by its path, and runs on Relight's own kernels")),
    "MAX_IMAGE_PIXELS": Sets("max_image_pixels", values.positive_integer),
    "MEDIA_URL_ALLOW_REDIRECTS": Notice("redirects are followed, and each is checked as the first URL is"),
    **each("*VIDEO_* *AUDIO_*", Notice(VIDEO)),
    **each("*MEDIA_* *IMAGE_FETCH*", Notice("images are fetched in one way, with fixed limits on time and size")),
    **each("MM_*", Notice(PREPROCESSING)),
    **each("XGRAMMAR_* REGEX_*", Notice(GRAMMARS)),
    **each("*COMPILE* *AOT_* *INDUCTOR_* *CUDAGRAPH*", Notice(COMPILING)),
    **each("CACHE_ROOT CONFIG_ROOT ASSETS_CACHE*", Notice("Relight has no folder of its own")),
    **each("ROCM_* XPU_* XLA_* TPU_* TARGET_DEVICE", Notice("Relight runs on CUDA or on the CPU, as --device says")),
    **each(
        "*ATTENTION* *ATTN* *FLASHINFER* *GEMM* *KERNEL* *MARLIN* *MOE* *MLA* *TRITON* HUMMING_* CPU_* *_LAYOUT "
        "TUNED_CONFIG_FOLDER",
        Notice(KERNELS),
    ),
}

# Only `relight serve` reads these.
SERVER_VARIABLES: dict[str, Rule] = {
    "API_KEY": Satisfied(),  # `ServerOptions` reads it.
    "HTTP_MAX_REQUEST_BODY_SIZE": Sets("max_body_bytes", values.positive_integer),
    "ALLOW_RUNTIME_LORA_UPDATING": ByValue(
        each("0 false", Satisfied()) | each("1 true", Implies("allow_runtime_lora_updating", True)),
        Notice("only 1 and true turn it on"),
    ),
    "ENABLE_COHERE_API": Refused(COHERE, OFF),
    "SERVER_DEV_MODE": Sets("enable_reset_prefix_cache_endpoint", lambda _, text: text not in OFF),
    "SKIP_MODEL_NAME_VALIDATION": Refused("a request's model is checked; list the names in --served-model-name", OFF),
    "ENABLE_RESPONSES_API_STORE": Notice("a request's store says whether its response is kept"),
    "ENFORCE_STRICT_TOOL_CALLING": Notice("a request's tool_choice and each tool's strict say what is enforced"),
    "HTTP_TIMEOUT_KEEP_ALIVE": Sets("timeout_keep_alive", values.positive_integer),
    **each(
        "MAX_N_SEQUENCES MAX_COMPLETION_PROMPTS MAX_STOP_* MAX_*BAD_WORDS* MAX_TOKENIZE_TOKENS CHAT_TEMPLATE_*",
        Notice("a request's limits are fixed, but for --max-body-bytes and --max-reply-bytes"),
    ),
}
# fmt: on
