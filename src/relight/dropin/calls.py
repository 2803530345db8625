"""What the blocking calls of `LLM` share: their arguments for each prompt, and the wait for their outputs."""

import contextlib
import queue
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from relight.core import checks
from relight.core.errors import EngineUnavailableError, InvalidRequestError
from relight.core.lora import LoRARequest
from relight.dropin.progress import ProgressBar
from relight.front.adapters.registry import Adapters, LoadedAdapter
from relight.front.journal.journal import Journal
from relight.front.outputs.state import RequestState

T = TypeVar("T")
LoRARequests = LoRARequest | Sequence[LoRARequest | None] | None  # for all prompts, or for each

SIGNAL_LATENCY = 0.1  # seconds


def list_prompts(name: str, prompts: object) -> list[Any]:
    listed = [prompts] if isinstance(prompts, str | Mapping) else checks.items(name, prompts)
    return [listed] if listed and isinstance(listed[0], int) else listed  # one prompt, as token ids


def per_prompt(name: str, value: T | Sequence[T], count: int) -> Sequence[T]:
    if not isinstance(value, Sequence):
        return [value] * count
    if len(value) != count:
        raise InvalidRequestError(f"{name} has {len(value)} entries for {count} prompts", name)
    return value


def resolve_adapters(adapters: Adapters, lora_request: LoRARequests, count: int) -> list[LoadedAdapter | None]:
    """Return each prompt's adapter. One that is to be read again is read once for all of them."""
    requests = per_prompt("lora_request", lora_request, count)
    resolved = {key: adapters.resolve(each) for key, each in {id(each): each for each in requests}.items()}
    return [resolved[id(each)] for each in requests]


def wait_for_all(
    states: list[RequestState],
    finished: queue.SimpleQueue[int],
    shown: bool,
    journal: Journal | None = None,
    on_finished: Callable[[int], object] = lambda index: None,
) -> None:
    """Wait until every request of a call has ended, and raise if no engine was left for one."""
    with ProgressBar(states, shown) as bar:
        num_left = len(states)
        while num_left:
            if journal and journal.failure:
                journal.save_trails().result()  # raises, unless the trouble has passed
            # Python sees a signal that comes just before a wait only when the wait ends.
            with contextlib.suppress(queue.Empty):
                on_finished(finished.get(timeout=SIGNAL_LATENCY))
                num_left -= 1
                bar.advance()
    if journal:
        journal.save_trails().result()
    for state in states:
        if state.request.found_no_engine:
            raise EngineUnavailableError(state.request.found_no_engine)


def attach_outputs(error: BaseException, outputs: Mapping[int, object], num_prompts: int) -> None:
    """Put a call's finished outputs, and the indices of its other prompts, on the exception that ends it."""
    unfinished = [index for index in range(num_prompts) if index not in outputs]
    vars(error).update(outputs=list(outputs.values()), unfinished=unfinished)
    if outputs:
        error.add_note(f"{len(outputs)} of {num_prompts} outputs are finished, and are this exception's `outputs`")
