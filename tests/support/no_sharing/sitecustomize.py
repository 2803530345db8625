"""Keeps engine processes from sharing a GPU, in the way that RELIGHT_TEST_NO_SHARING names.

`export` and `import` make that call of CUDA IPC fail, and `context` lets one process at a time use the device. With
RELIGHT_TEST_CPU_SHARING, the CPU's shared memory fails at the same places.
"""

import fcntl
import os
import sys
import tempfile

CUDA_ERROR_NOT_SUPPORTED = 801
FUNCTIONS = {"export": "cuIpcGetMemHandle", "import": "cuIpcOpenMemHandle_v2"}

if "relight.engine" in sys.orig_argv:
    import torch

    from relight.engine import shared_memory
    from relight.engine.startup import device

    fault = os.environ["RELIGHT_TEST_NO_SHARING"]
    lock = os.open(os.path.join(tempfile.gettempdir(), "context.lock"), os.O_CREAT | os.O_RDWR)
    real_driver, real_set_device = shared_memory._driver, torch.cuda.set_device
    real_next_buffer, real_cpu = shared_memory.SharedHostMemory._next_buffer, device._cpu

    class Driver:
        def __getattr__(self, name):
            if name == FUNCTIONS.get(fault):
                return lambda *_: CUDA_ERROR_NOT_SUPPORTED
            return getattr(real_driver(), name)

    def set_device(chosen):
        try:
            if fault == "context":
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise RuntimeError("CUDA error: CUDA-capable device(s) is/are busy or unavailable") from None
        if torch.cuda.is_available():
            real_set_device(chosen)

    def next_buffer(memory, size):
        is_mapping = len(memory._buffers) < len(memory.handles)
        error = shared_memory.SharingError(f"{FUNCTIONS.get(fault)}: operation not supported")
        if is_mapping and fault == "import":
            raise error
        if fault == "export":
            memory.export_error = error
            return torch.empty(size, dtype=torch.uint8)
        return real_next_buffer(memory, size)

    def cpu_with_context(*arguments):
        device._create_context(torch.device("cuda", 0))
        return real_cpu(*arguments)

    shared_memory._driver, torch.cuda.set_device = Driver, set_device
    if os.environ.get("RELIGHT_TEST_CPU_SHARING"):
        shared_memory.SharedHostMemory._next_buffer, device._cpu = next_buffer, cpu_with_context
        torch.cuda.synchronize = lambda _=None: None
