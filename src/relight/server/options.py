"""Declares the options of the HTTP server. The engine's options are in `core/options.py`."""

import os
import re
from dataclasses import dataclass
from typing import Literal

from relight.core.declared import check_options, option
from relight.core.errors import StartupError
from relight.dropin.names import API_KEY_ALIAS


@dataclass(frozen=True)
class ServerOptions:
    host: str = option("127.0.0.1", "Address to listen on.")
    port: int = option(8000, "Port to listen on; 0 takes any free one.", minimum=0)
    served_model_name: list[str] | None = option(  # noqa: RUF009
        None, "Names that requests may use; replies carry the first. Default: the model argument."
    )
    api_key: list[str] | None = option(  # noqa: RUF009
        None,
        f"API keys, one of which a request must bring. Default: `RELIGHT_API_KEY` or `{API_KEY_ALIAS}`, or else none.",
    )
    ssl_certfile: str | None = option(None, "Serve HTTPS with this PEM certificate chain.")
    ssl_keyfile: str | None = option(None, "The private key for HTTPS, unless it is in `--ssl-certfile`.")
    root_path: str | None = option(None, "The prefix under which a proxy shows the routes.")
    allowed_origins: list[str] | None = option(  # noqa: RUF009
        None, "Origins whose web pages may call the server, or `*`. Default: local ones, or all if there is an API key."
    )
    allowed_hosts: list[str] | None = option(  # noqa: RUF009
        None,
        "Names that the `Host` header may have besides local ones; `*` is a wildcard. "
        "Default: none on loopback with no API key, and otherwise all.",
    )
    response_role: str = option("assistant", "The role in chat replies.")
    tool_call_parser: Literal["hermes", "llama3_json", "mistral"] | None = option(
        None, "The format of the model's tool calls. Default: the one in its chat template."
    )
    reasoning_parser: Literal["deepseek_r1", "qwen3", "none"] | None = option(
        None,
        "How reasoning is split off a reply: `deepseek_r1` and `qwen3` both take the text within `<think>`. "
        "Default: do so if the chat template has that tag.",
    )
    trust_request_chat_template: bool = option(False, "Let a request bring its own chat template.")
    enable_force_include_usage: bool = option(False, "Put usage in every chunk of completions and chat.")
    enable_tokenizer_info_endpoint: bool = option(False, "Serve `/tokenizer_info`.")
    max_num_queued_reqs: int = option(4096, "Most requests at once, running or waiting; more get a 503.")
    max_body_bytes: int = option(16 * 2**20, "Largest body of a request; a larger one gets a 413.")
    max_reply_bytes: int = option(512 * 2**20, "Most memory that one request's outputs may take; more gets a 400.")
    shutdown_timeout: float = option(30, "Seconds that running requests get to finish after a SIGTERM.")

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
        if self.ssl_keyfile and not self.ssl_certfile:
            raise StartupError("ssl_keyfile needs ssl_certfile")
        if self.root_path:
            object.__setattr__(self, "root_path", f"/{self.root_path.strip('/')}".rstrip("/"))


def _key_from_the_environment() -> list[str] | None:
    """Read the API key. An empty `RELIGHT_API_KEY` is a lost secret, while an empty alias means no key, as in vLLM."""
    own, alias = os.environ.get("RELIGHT_API_KEY"), os.environ.get(API_KEY_ALIAS)
    if own == "" and not alias:
        raise StartupError("RELIGHT_API_KEY is empty, which would let everybody in; unset it if that is meant")
    key = own or alias
    return [key] if key else None
