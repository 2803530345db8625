"""What a child does once it has a link: wait to be told what to start, and then serve, follow or keep."""

import gc
import signal
from typing import NoReturn

import torch

from relight.core.errors import ShortageError, brief
from relight.core.link import ASSERT_SIGNAL, Link
from relight.core.messages import Command, Event, Failed, Start, heartbeat
from relight.engine.distributed.rendezvous import Rendezvous
from relight.engine.errors import PeerLostError, StepTooLargeError, is_out_of_memory
from relight.engine.shared_memory import SharingError
from relight.engine.startup.device import NoContextError, choose_platform, prepare_kernels
from relight.engine.startup.startup import start_engine, start_keeper, start_worker


def run(link: Link[Event, Command]) -> Failed:
    """Serve as the front's `Start` says. Return only with a failure that the front must tell apart from others."""
    prepare_kernels()  # Meanwhile, the front takes seconds to import transformers and to read the checkpoint.
    gc.freeze()  # Otherwise each full collection during the start would walk all that has been imported.
    start = None
    while not isinstance(start, Start):
        start = link.receive(60)
    try:
        _run(link, start)
    except StepTooLargeError as error:
        return Failed(str(error), failed_tokens=error.tokens, shortage=True)
    except PeerLostError as error:
        return Failed(str(error), secondary=True)
    except SharingError as error:
        return Failed(str(error), cannot_share=True)
    except NoContextError as error:
        if start.kept:  # the keeper got a context, so one process alone would do
            return Failed(f"a second process {error}", cannot_share=True)
        return Failed(str(error))


def _run(link: Link[Event, Command], start: Start) -> NoReturn:
    options, spec, kept = start.options, start.spec, start.kept
    rendezvous = Rendezvous(start.seat, options.num_ranks, link)
    notices: list[str] = []
    with torch.inference_mode():
        try:
            platform = choose_platform(options, spec, notices, rendezvous)
            if options.standby and not kept:
                link.send(start_keeper(options, spec, platform, notices))
                while True:
                    signal.pause()
            rank, ready = (
                start_worker(options, spec, platform, notices, kept)
                if start.seat.rank
                else start_engine(options, spec, platform, notices, kept, start.vocabulary)
            )
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            raise ShortageError(f"cannot start: {brief(error)}") from None
        gc.freeze()  # A full collection would walk the model and the kernels in the middle of a step.
        signal.signal(ASSERT_SIGNAL, lambda *_: _fail_assertion(platform.device))
        link.send(ready)
        rank.serve(link, heartbeat(ready.step_timeout))


def _fail_assertion(device: torch.device) -> None:
    """Raise a real device-side assert, which spoils the process's CUDA context. On the CPU it is a plain error."""
    torch._assert_async(torch.zeros((), dtype=torch.bool, device=device), "an assertion failed, as SIGUSR2 asked")
    torch.cuda.synchronize(device)
