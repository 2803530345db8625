"""The options of the benchmarks that start a server."""

from dataclasses import dataclass
from typing import Literal

from relight.core.declared import check_options, option
from relight.core.errors import StartupError


@dataclass(frozen=True)
class ChaosOptions:
    streams: int = option(16, "Requests at once.")
    prompt_tokens: int = option(32, "Tokens in each prompt.")
    output_tokens: int = option(64, "Tokens in each output.")
    faults: int = option(10, "How many signals to send.")
    fault: Literal["any", "kill", "freeze", "assert"] = option(
        "any",
        "The fault to cause: `kill` sends SIGKILL, `freeze` SIGSTOP, and `assert` SIGUSR2, on which an engine raises a "
        "device-side assert. A freeze lasts for `--step-timeout`.",
    )
    target: Literal["any", "engine", "prefill", "decode", "standby", "keeper"] = option(
        "any", "Which child process gets the signals."
    )
    interval: float = option(2, "Mean seconds from a recovery to the next fault.")
    wait_for_standby: bool = option(True, "Count a recovery as over only once a standby is warm again.")

    def __post_init__(self) -> None:
        check_options(self)
        if self.target == "keeper" and self.fault in ("freeze", "assert"):
            raise StartupError(f"a keeper runs nothing, so --fault {self.fault} has no effect on it; use --fault kill")


@dataclass(frozen=True)
class SoakOptions:
    requests: int = option(10_000, "How many requests to send. Every fifth is disconnected.", minimum=10)
    concurrency: int = option(32, "Requests at once.")

    def __post_init__(self) -> None:
        check_options(self)
