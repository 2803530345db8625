"""The server's own options."""

from dataclasses import dataclass

from relight.core.options import option


@dataclass(frozen=True)
class ServerOptions:
    host: str = option("127.0.0.1", "Address to listen on.")
    port: int = option(8000, "Port to listen on; 0 takes any free one.", least=0)
    served_model_name: list[str] | None = option(  # noqa: RUF009
        None, "Names that requests may use; replies carry the first. Default: the model argument."
    )
