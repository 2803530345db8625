"""The server's own options."""

from dataclasses import dataclass

from relight.core.options import check_options, option


@dataclass(frozen=True)
class ServerOptions:
    host: str = option("127.0.0.1", "Address to listen on.")
    port: int = option(8000, "Port to listen on; 0 takes any free one.", least=0)
    served_model_name: list[str] | None = option(  # noqa: RUF009
        None, "Names that requests may use; replies carry the first. Default: the model argument."
    )
    max_num_queued_reqs: int = option(4096, "Most requests at once, running or waiting; more get a 503.")
    max_body_bytes: int = option(16 * 2**20, "Largest body of a request; a larger one gets a 413.")
    shutdown_timeout: float = option(30, "Seconds that running requests get to finish after a SIGTERM.")

    def __post_init__(self) -> None:
        check_options(self)
