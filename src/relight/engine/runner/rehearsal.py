"""Finds out whether a model can be captured in a CUDA graph, without trying.

A capture that fails leaves torch's allocator and its random generator in the middle of it, for good.
"""

import itertools
import traceback
import warnings
from pathlib import Path

import torch

from relight.engine.copies import upload
from relight.engine.runner.inputs import InputBuilder
from relight.models.base import CausalLM

WAIT_MESSAGE = "synchronizing CUDA operation"  # in torch's error


def find_wait(model: CausalLM, inputs: InputBuilder) -> str | None:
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
