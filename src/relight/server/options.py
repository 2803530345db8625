"""Declares the options of the HTTP server. The engine's options are in `core/options.py`."""

import os
import re
from dataclasses import dataclass
from typing import Any, Literal

from relight.core.declared import check_options, option
from relight.core.errors import StartupError
from relight.core.log_format import LogFormat
from relight.dropin.names import API_KEY_ALIAS

# These are vLLM's names. `text/formats` has a format for each.
ToolCallParser = Literal[
    "deepseek_v3", "gemma4", "glm45", "glm47", "hermes", "llama3_json", "llama4_json", "mistral", "openai",
    "phi4_mini_json", "qwen3_coder", "qwen3_xml",
]  # fmt: skip
ReasoningParser = Literal[
    "deepseek_r1", "deepseek_v3", "gemma4", "glm45", "glm47", "mistral", "nemotron_v3", "openai_gptoss", "qwen3", "none"
]
# The options that shape a reply to a given request.
REPLY_OPTIONS = (
    "response_role",
    "tool_call_parser",
    "reasoning_parser",
    "default_chat_template_kwargs",
    "return_tokens_as_token_ids",
)


@dataclass(frozen=True)
class ServerOptions:
    host: str = option("127.0.0.1", "Address to listen on.")
    port: int = option(8000, "Port to listen on; 0 takes any free one.", minimum=0)
    served_model_name: list[str] | None = option(
        None, "Names that requests may use; replies carry the first. Default: the model argument."
    )
    api_key: list[str] | None = option(
        None,
        f"API keys, one of which a request must bring. Default: `RELIGHT_API_KEY` or `{API_KEY_ALIAS}`, or else none.",
    )
    ssl_certfile: str | None = option(None, "Serve HTTPS with this PEM certificate chain.")
    ssl_keyfile: str | None = option(None, "The private key for HTTPS, unless it is in `--ssl-certfile`.")
    root_path: str | None = option(None, "The prefix under which a proxy shows the routes.")
    allowed_origins: list[str] | None = option(
        None, "Origins whose web pages may call the server, or `*`. Default: local ones, or all if there is an API key."
    )
    allowed_hosts: list[str] | None = option(
        None,
        "Names that the `Host` header may have besides local ones; `*` is a wildcard. "
        "Default: none on loopback with no API key, and otherwise all.",
    )
    response_role: str = option("assistant", "The role in chat replies.")
    tool_call_parser: ToolCallParser | None = option(
        None, "The format of the model's tool calls. Default: the one that its chat template writes."
    )
    reasoning_parser: ReasoningParser | None = option(
        None, "How reasoning is split off a reply. Default: as the chat template marks it."
    )
    default_chat_template_kwargs: dict[str, Any] | None = option(
        None, "Variables for the chat template, as a JSON object. A request's own fields override them."
    )
    trust_request_chat_template: bool = option(False, "Let a request bring its own chat template.")
    return_tokens_as_token_ids: bool = option(
        False, "Write tokens as `token_id:N` in the logprobs of completions and chat, unless a request says otherwise."
    )
    enable_force_include_usage: bool = option(False, "Put usage in every chunk of completions and chat.")
    enable_tokenizer_info_endpoint: bool = option(False, "Serve `/tokenizer_info`.")
    allow_runtime_lora_updating: bool = option(
        False, "Serve the routes that load and unload adapters, by which a client may name any folder or hub id."
    )
    enable_reset_prefix_cache_endpoint: bool = option(False, "Serve `/reset_prefix_cache`, which any client may call.")
    max_num_queued_reqs: int = option(4096, "Most requests at once, running or waiting; more get a 503.")
    max_body_bytes: int = option(16 * 2**20, "Largest body of a request; a larger one gets a 413.")
    max_reply_bytes: int = option(512 * 2**20, "Most memory that one request's outputs may take; more gets a 400.")
    max_queued_image_bytes: int = option(
        16 * 2**30, "Memory for the preprocessed images of all requests, running or waiting; more get a 503."
    )
    response_store_bytes: int = option(
        256 * 2**20, "Memory for stored responses, which the API keys share equally; 0 stores none.", minimum=0
    )
    state_dir: str | None = option(
        None,
        "Folder for files, batches and background responses; with it, all stored responses outlive a restart. "
        "Default: one for this model and port under `$XDG_STATE_HOME/relight`, made when it is first needed.",
    )
    max_state_bytes: int = option(
        16 * 2**30, "Disk for the state folder, which the API keys share equally; 0 keeps nothing.", minimum=0
    )
    max_file_bytes: int = option(512 * 2**20, "Largest file that can be uploaded; a larger one gets a 413.")
    shutdown_timeout: float = option(30, "Seconds that running requests get to finish after a SIGTERM.")
    timeout_keep_alive: int = option(
        620, "Seconds for which an idle connection stays open. Keep it above the load balancer's own limit."
    )
    log_format: LogFormat = option("text", "`json` makes each line of the log a JSON object.")
    disable_uvicorn_access_log: bool = option(False, "Log no line for each HTTP request.")
    disable_access_log_for_endpoints: str | None = option(
        None, "Routes that the access log leaves out, with commas between them, such as `/load,/v1/models`."
    )

    def __post_init__(self) -> None:
        if self.api_key is None:
            object.__setattr__(self, "api_key", _key_from_the_environment())
        check_options(self)
        if self.api_key is not None and not all(key.strip() for key in self.api_key or [""]):
            raise StartupError("api_key is empty, which would let everybody in; leave it out if that is meant")
        for host in self.allowed_hosts or []:
            if not re.fullmatch(r"[\w.*-]+", host, re.ASCII):
                raise StartupError(
                    f"allowed_hosts takes names with no scheme or port, such as llm.example.com, got {host!r}"
                )
        if self.state_dir == "":
            raise StartupError("state_dir is empty; name a folder, or leave it out")
        if self.state_dir and not self.max_state_bytes:
            raise StartupError("state_dir cannot be used with a max_state_bytes of 0, which keeps nothing")
        if self.ssl_keyfile and not self.ssl_certfile:
            raise StartupError("ssl_keyfile needs ssl_certfile")
        for route in self.unlogged_routes:
            if not route.startswith("/"):
                raise StartupError(f"disable_access_log_for_endpoints takes routes that begin with /, got {route!r}")
        if self.root_path:
            object.__setattr__(self, "root_path", f"/{self.root_path.strip('/')}".rstrip("/"))

    @property
    def unlogged_routes(self) -> set[str]:
        return {route.strip() for route in (self.disable_access_log_for_endpoints or "").split(",")} - {""}

    def share_per_key(self, total_bytes: int) -> int:
        """Divide a limit equally among the API keys. A server without keys has one share."""
        return total_bytes // max(len(set(self.api_key or ())), 1)


def _key_from_the_environment() -> list[str] | None:
    """Read the API key. An empty `RELIGHT_API_KEY` is a lost secret, while an empty alias means no key, as in vLLM."""
    own, alias = os.environ.get("RELIGHT_API_KEY"), os.environ.get(API_KEY_ALIAS)
    if own == "" and not alias:
        raise StartupError("RELIGHT_API_KEY is empty, which would let everybody in; unset it if that is meant")
    key = own or alias
    return [key] if key else None
