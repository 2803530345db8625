"""A child of the front: `python -m relight.engine FOLDER PARENT_PID STACK_FD`.

It becomes a rank of an engine or of a keeper. When a signal ends it, it writes its Python stack to the pipe STACK_FD.
On Ray the parent is an agent, and FOLDER is `-`: a ticket to the front comes on standard input.
"""

import ctypes
import faulthandler
import os
import signal
import sys
import threading
import time
import traceback
from pathlib import Path
from typing import NoReturn

import msgspec

from relight.core.errors import StartupError, brief
from relight.core.link import STACK_SIGNAL, Link, Ticket, remove_folder
from relight.core.messages import Command, Event, Failed
from relight.core.shortages import is_shortage

PR_SET_PDEATHSIG = 1


def exit_with_parent(parent_pid: int, folder: Path | None) -> None:
    """Wait until the parent is gone, and then remove the sockets' folder and end the process."""
    # A pipe would not do: a process that the front has forked would keep it open.
    while os.getppid() == parent_pid:
        time.sleep(0.2)
    if folder:
        remove_folder(folder)
    os._exit(1)


def write_stack_at_death(stack_fd: int) -> None:
    """Have fatal signals write every thread's stack. The handlers need no GIL, so they work in a hung process."""
    os.set_inheritable(stack_fd, False)
    faulthandler.enable(stack_fd)
    for number in STACK_SIGNAL, signal.SIGTERM:
        signal.signal(number, signal.SIG_DFL)
        faulthandler.register(number, stack_fd, chain=True)  # the default action follows, which ends the process


def tune_libraries() -> None:
    """Set the variables that libraries read when torch is imported. What the user has set stays."""
    # oneDNN and torch each keep code for the last 1,024 GEMM shapes: 600 MB, as batch sizes vary.
    for cache in "ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY":
        os.environ.setdefault(cache, "32")
    os.environ.setdefault("TORCH_BLAS_PREFER_CUBLASLT", "1")  # The kernels would choose it, with a warning from torch.
    os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")  # Triton 3.9 warns that this default will change.
    # By default an OpenMP thread spins for milliseconds while it waits for another. When a second process needs a
    # core, as a starting standby does, that makes a step on the CPU many times as slow.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "10000")


def run(link: Link[Event, Command]) -> None:
    """Run the child's program, and send the front the event with which it ends."""
    tune_libraries()
    # This import takes seconds, which overlap with the front's reading of the checkpoint's folder.
    from relight.engine import program

    link.send(program.run(link))


def connect(folder: Path | None) -> Link[Event, Command]:
    """Open the link to the front: through the sockets in `folder`, or else by the ticket on standard input."""
    if folder:
        return Link.to_front(folder)
    # A broken connection ends the process with SIGHUP, by which the front knows that no request is to blame.
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    ticket = msgspec.json.decode(sys.stdin.buffer.read(), type=Ticket)
    return Link.to_remote_front(ticket, on_break=lambda: os.kill(os.getpid(), signal.SIGHUP))


def main(folder: Path | None, parent_pid: int, stack_fd: int) -> NoReturn:
    write_stack_at_death(stack_fd)
    if sys.platform == "linux":  # A frozen child has to wake up to see that its parent is gone.
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGCONT)
    threading.Thread(target=exit_with_parent, args=(parent_pid, folder), daemon=True).start()
    link = connect(folder)
    try:
        run(link)
    except StartupError as error:
        link.send(Failed(str(error), shortage=is_shortage(error)))
    except Exception as error:
        stack = "".join(traceback.format_tb(error.__traceback__))
        reason = f"the engine hit {type(error).__name__}: {brief(error)}"
        link.send(Failed(reason, stack.rstrip(), shortage=is_shortage(error)))
    link.close(linger=5)
    os._exit(1)  # After a CUDA error, cleaning up would only fail or hang.


if __name__ == "__main__":
    main(None if sys.argv[1] == "-" else Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]))
