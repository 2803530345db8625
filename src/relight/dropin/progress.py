"""The progress bar of the calls of `LLM`."""

from typing import Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, ProgressColumn, Task, TimeElapsedColumn
from rich.text import Text

from relight.front.outputs.state import RequestState


class _TokenRate(ProgressColumn):
    max_refresh = 0.5

    def __init__(self, requests: list[RequestState]) -> None:
        super().__init__()
        self._requests = requests

    def render(self, task: Task) -> Text:
        samples = (each for request in self._requests for each in request.samples)
        tokens = sum(max(each.num_tokens - each.sample.num_restored, 0) for each in samples)
        tokens += sum(len(each.request.prompt_ids) for each in self._requests if each.request.pooled)
        return Text(f"{tokens:,} tokens, {tokens / max(task.finished_time or task.elapsed or 0, 1e-3):,.0f}/s")


class ProgressBar:
    """It is drawn on standard error, so that a script's output stays its own."""

    def __init__(self, requests: list[RequestState], shown: bool) -> None:
        self._bar = None
        if shown:
            columns = BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), _TokenRate(requests)
            self._bar = Progress(
                "Prompts", *columns, console=Console(stderr=True), refresh_per_second=4, redirect_stdout=False
            )
            self._task = self._bar.add_task("", total=len(requests))

    def advance(self) -> None:
        if self._bar:
            self._bar.advance(self._task)

    def __enter__(self) -> Self:
        if self._bar:
            self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar:
            self._bar.stop()
