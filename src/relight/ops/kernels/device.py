"""The properties of the GPU that the kernels' launches depend on."""

import functools
from typing import NamedTuple

import torch
import triton

# Gluon still changes between Triton releases. With any other release, the kernels that are written in it do not run.
GLUON_RELEASES = ("3.6.", "3.7.", "3.8.", "3.9.")


class DeviceProperties(NamedTuple):
    capability: int  # 90 for an H100, and 0 under Triton's interpreter
    num_sms: int
    shared_memory_per_sm: int  # bytes


@functools.cache
def properties() -> DeviceProperties:
    """Return the current GPU's properties. They are cached, since a process uses one GPU."""
    if not torch.cuda.is_available():
        return DeviceProperties(capability=0, num_sms=4, shared_memory_per_sm=0)
    gpu = torch.cuda.get_device_properties(torch.cuda.current_device())
    return DeviceProperties(
        capability=10 * gpu.major + gpu.minor,
        num_sms=gpu.multi_processor_count,
        shared_memory_per_sm=gpu.shared_memory_per_multiprocessor,
    )


def runs_gluon() -> bool:
    """Tell whether the warp-specialized kernels can run, which are for compute capability 9.0."""
    return properties().capability == 90 and triton.__version__.startswith(GLUON_RELEASES)
