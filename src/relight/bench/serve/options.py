"""The options of the serving benchmark, under vLLM's names."""

import math
import numbers
from dataclasses import dataclass
from os import PathLike, fspath
from typing import Any, Literal, Self

from relight.bench.workloads import FIRST_ID, LAST_ID, WORKLOADS
from relight.core.declared import check_options, flag_of, option
from relight.core.errors import StartupError

METRICS = ("ttft", "tpot", "itl", "e2el")
LIMITED_METRICS = ("ttft", "tpot", "e2el")  # those with one value for each request

RANDOM_OPTIONS = {"random_input_len", "random_output_len", "random_range_ratio", "random_prefix_len"}
RANDOM_OPTIONS |= {"random_turns", "think_time"}
TOKENIZER_OPTIONS = {"tokenizer", "trust_remote_code"}
DATASET_OPTIONS = {
    "random": RANDOM_OPTIONS | {"num_prompts", "vocab_size"},
    "sharegpt": {"num_prompts", "dataset_path", "sharegpt_output_len"},
    "custom": {"num_prompts", "dataset_path", "custom_output_len", "skip_chat_template"},
}
ANY_DATASET_OPTION = set().union(*DATASET_OPTIONS.values())
SERVED_WORKLOADS = [name for name, each in WORKLOADS.items() if each.samples == 1]  # the client times one choice


@dataclass(frozen=True)
class ServeOptions:
    backend: Literal["openai", "vllm", "openai-chat"] = option(
        "openai", "The API to call: `openai` and `vllm` both mean completions, and `openai-chat` chat."
    )
    host: str = option("127.0.0.1", "The server's address.")
    port: int = option(8000, "The server's port.")
    base_url: str | None = option(
        None, "The server's URL without `/v1`, such as `https://example.com/llm`, instead of `--host` and `--port`."
    )
    endpoint: str | None = option(
        None, "The route to call. Default: `/v1/completions`, or `/v1/chat/completions` for chat."
    )
    model: str | None = option(None, "Hub id or folder of the model. Default: the first that the server lists.")
    served_model_name: str | None = option(None, "The name that requests carry. Default: the model's.")
    tokenizer: str | None = option(None, "Hub id or folder of the tokenizer. Default: the model's.")
    trust_remote_code: bool = option(False, "Let the tokenizer's own code run.")
    skip_tokenizer_init: bool = option(False, "Load no tokenizer: random prompts are sent as token ids.")

    dataset_name: Literal["random", "sharegpt", "custom"] = option(
        "random", "The kind of data set; `custom` is JSON Lines."
    )
    dataset_path: str | None = option(None, "The file of a `sharegpt` or `custom` data set.")
    workload: str | None = option(None, f"Instead of a data set, one of {', '.join(SERVED_WORKLOADS)}.")
    num_prompts: int = option(1000, "Requests at each rate.")
    seed: int = option(0, "Seeds the prompts and the arrivals.", minimum=0)
    random_input_len: int = option(1024, "Tokens in a random prompt, after the prefix.")
    random_output_len: int = option(128, "Tokens in the output of a random prompt.")
    random_range_ratio: float = option(
        0.0, "Random prompts and their outputs vary in length by up to this share, either way. Below 1."
    )
    random_prefix_len: int = option(0, "Tokens of a prefix that all random prompts share.", minimum=0)
    random_turns: int = option(
        1, "Requests in each random chat. A later turn's prompt is the earlier prompt and reply, and then new tokens."
    )
    think_time: float = option(0.0, "Seconds between a reply's end and its chat's next turn.")
    vocab_size: int = option(LAST_ID, "Random token ids stay below this; for tiny models.", minimum=FIRST_ID + 1)
    sharegpt_output_len: int | None = option(
        None, "Tokens in each `sharegpt` output. Default: as many as in the recorded reply."
    )
    custom_output_len: int = option(
        256, "Tokens in each `custom` output; -1 takes each line's `output_tokens`.", minimum=-1
    )
    skip_chat_template: bool = option(False, "Send `custom` prompts to completions as they are.")
    ignore_eos: bool = option(False, "Run every output to its length. Always on for random prompts and workloads.")
    temperature: float | None = option(None, "Sampling temperature. Default: the workload's, or else the server's.")
    cache_salt: bool = option(True, "Send a new `cache_salt` at each rate, to shut out what earlier runs cached.")

    burstiness: float = 1.0  # may be infinite, which a declared option may not
    max_concurrency: int | None = option(None, "Most requests in flight; the others wait in the client.")
    processes: int | None = option(None, "Processes that send and read. Default: one for 32 requests, up to 8.")
    timeout: float = option(600.0, "Seconds of silence after which a request has failed.")

    goodput: list[str] | None = option(None, "Limits in milliseconds, such as `ttft:250 tpot:20 e2el:9000`.")
    percentile_metrics: str = option(",".join(METRICS), "The latencies to report.")
    metric_percentiles: str = option("99", "The percentiles of each latency to report, such as `50,90,99.9`.")
    save_detailed: bool = option(False, "Keep each request's lengths, times, text and error in the result.")

    @classmethod
    def from_keywords(cls, given: dict[str, Any]) -> Self:
        """Also refuses an option that the others leave without effect."""
        options = cls(**{name: fspath(v) if isinstance(v, PathLike) else v for name, v in given.items()})
        for reason, names in options._unused().items():
            if clashing := sorted(name for name in names if given.get(name) is not None):
                raise StartupError(f"{flag_of(clashing[0])} has no effect {reason}")
        return options

    def __post_init__(self) -> None:
        check_options(self)
        check_positive("burstiness", self.burstiness)
        check_positive("timeout", self.timeout)
        if self.port > 65535:
            raise StartupError(f"port must be at most 65535, got {self.port}")
        if self.endpoint and not self.endpoint.startswith("/"):
            raise StartupError(f"endpoint must start with a slash, got {self.endpoint!r}")
        if self.workload is not None and self.workload not in SERVED_WORKLOADS:
            raise StartupError(f"workload must be one of {', '.join(SERVED_WORKLOADS)}, got {self.workload!r}")
        if self.random_range_ratio >= 1:
            raise StartupError(f"random_range_ratio must be below 1, got {self.random_range_ratio}; 0 fixes lengths")
        if self.custom_output_len == 0:
            raise StartupError("custom_output_len must be at least 1, or -1 for each line's own, got 0")
        if self.dataset_name != "random" and self.workload:
            raise StartupError(f"give --workload or --dataset-name {self.dataset_name}, not both")
        if self.dataset_name != "random" and not self.dataset_path:
            raise StartupError(f"--dataset-name {self.dataset_name} needs --dataset-path")
        if self.chat and self.sends_ids:
            raise StartupError("token ids cannot be sent as a chat; use --backend openai")
        if self.skip_tokenizer_init and self.dataset_name == "sharegpt":
            raise StartupError("ShareGPT is sampled by token counts, so it cannot run with --skip-tokenizer-init")
        if self.skip_tokenizer_init and self.applies_template:
            raise StartupError("with --skip-tokenizer-init there is no chat template; add --skip-chat-template")
        self.limits(), self.metrics(), self.percentiles()  # a mistake in one of these must not wait for the run's end

    @property
    def chat(self) -> bool:
        return self.backend == "openai-chat"

    @property
    def sends_ids(self) -> bool:
        return bool(self.workload) or (self.skip_tokenizer_init and self.dataset_name == "random")

    @property
    def applies_template(self) -> bool:
        return self.dataset_name == "custom" and not (self.chat or self.skip_chat_template)

    @property
    def server_url(self) -> str:
        host = f"[{self.host}]" if self.host.count(":") > 1 and "[" not in self.host else self.host  # IPv6
        return self.base_url.rstrip("/") if self.base_url else f"http://{host}:{self.port}"

    @property
    def url(self) -> str:
        return self.server_url + (self.endpoint or ("/v1/chat/completions" if self.chat else "/v1/completions"))

    def limits(self) -> dict[str, float]:
        """Milliseconds, by metric."""
        words = self.goodput.split() if isinstance(self.goodput, str) else self.goodput or []
        limits = {}
        for word in words:
            metric, _, limit = word.partition(":")
            if metric not in LIMITED_METRICS or metric in limits or not 0 <= _number(limit) < math.inf:
                raise StartupError(f"goodput takes ttft:MS, tpot:MS and e2el:MS, each at most once, got {word!r}")
            limits[metric] = float(limit)
        return limits

    def metrics(self) -> list[str]:
        names = [name.strip() for name in self.percentile_metrics.split(",")]
        if not set(names) <= set(METRICS):
            raise StartupError(f"percentile_metrics must be among {','.join(METRICS)}, got {self.percentile_metrics!r}")
        return [metric for metric in METRICS if metric in names]

    def percentiles(self) -> list[float]:
        found = [_number(word) for word in self.metric_percentiles.split(",")]
        if not all(0 <= percentile <= 100 for percentile in found):
            raise StartupError(f"metric_percentiles must be numbers from 0 to 100, got {self.metric_percentiles!r}")
        return sorted(set(found))

    def _unused(self) -> dict[str, set[str]]:
        unused = {"with --base-url": {"host", "port"}} if self.base_url else {}
        if self.workload:
            unused["with --workload"] = (ANY_DATASET_OPTION - {"vocab_size"}) | TOKENIZER_OPTIONS
        else:
            unused[f"with --dataset-name {self.dataset_name}"] = ANY_DATASET_OPTION - DATASET_OPTIONS[self.dataset_name]
        if self.random_turns == 1:
            unused["without --random-turns"] = {"think_time"}
        if self.skip_tokenizer_init:
            unused["with --skip-tokenizer-init"] = TOKENIZER_OPTIONS
        if not self.sends_ids:
            unused["on text prompts; token ids are sent with --skip-tokenizer-init"] = {"vocab_size"}
        return unused


def check_positive(name: str, value: object) -> None:
    if not isinstance(value, numbers.Real) or not float(value) > 0:
        raise StartupError(f"{name} must be a number above 0, got {value!r}")


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan
