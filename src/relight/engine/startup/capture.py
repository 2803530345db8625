"""Captures an engine's CUDA graphs, once it has found out that its models allow that.

A capture that fails leaves torch's allocator and its random generator in the middle of it, for good.
"""

import itertools
import traceback
import warnings
from pathlib import Path

import torch

from relight.core.errors import StartupError, brief
from relight.engine.copies import upload
from relight.engine.errors import is_out_of_memory
from relight.engine.runner.inputs import InputBuilder
from relight.engine.runner.runner import Runner
from relight.models.base import CausalLM

WAIT_MESSAGE = "synchronizing CUDA operation"  # in torch's error


def capture_graphs(runner: Runner, max_tokens: int, notices: list[str]) -> int:
    """Capture the graphs, unless a model of transformers' waits for the device. Return how many there are."""
    forwards = [runner.forward, runner.draft.forward] if runner.draft else [runner.forward]
    foreign = [forward for forward in forwards if forward.model.spec.fallback]
    for forward in foreign:
        if place := _find_host_sync(forward.model, forward.inputs):
            notices.append(
                f"there are no CUDA graphs, so small steps are several times slower: {forward.model.spec.architecture} "
                f"waits for the GPU in the middle of a step, at {place}"
            )
            return 0
    try:
        return runner.capture_graphs(max_tokens)
    except RuntimeError as error:  # torch cannot undo a capture that broke off, so this process must not serve
        if not foreign or is_out_of_memory(error):
            raise
        raise StartupError(
            f"{foreign[0].model.spec.architecture} cannot be captured in a CUDA graph ({brief(error)}); "
            "start with --enforce-eager"
        ) from None


def _find_host_sync(model: CausalLM, inputs: InputBuilder) -> str | None:
    """Run a step of padding, and return the file and line at which the host waits for the device, if it does.

    That happens where it reads a tensor, or copies one from memory that is not pinned. A graph can do neither.
    """
    sent = upload(model.device, *itertools.chain.from_iterable(inputs.make_packets([], pad_to=2)))
    step, mode = inputs.model_input(sent, num_decodes=1), torch.cuda.get_sync_debug_mode()
    try:
        with warnings.catch_warnings(action="ignore"):  # that the mode is a prototype
            torch.cuda.set_sync_debug_mode("error")
        model(step)
    except RuntimeError as error:
        if WAIT_MESSAGE not in str(error):
            raise
        frame = traceback.extract_tb(error.__traceback__)[-1]
        return f"{Path(frame.filename).name}:{frame.lineno}"
    finally:
        torch.cuda.set_sync_debug_mode(mode)
    return None
