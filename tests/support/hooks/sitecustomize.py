"""Python runs this in every process that has its folder on the path. See `tests.support.faults`."""

import contextlib
import os
import sys
from pathlib import Path

if "RELIGHT_TEST_SHORTAGES" in os.environ:
    import shortages  # noqa: F401

if "relight.engine" in sys.orig_argv:
    from relight.engine.loop import Engine
    from relight.engine.runner.runner import Runner
    from relight.engine.startup import memory

    hook, launch, serve = Path(os.environ["RELIGHT_TEST_HOOK"]), Runner.launch, Engine.serve
    scope = {"serving": False, "disarm": hook.unlink}

    def launch_after_hook(runner, step):
        with contextlib.suppress(FileNotFoundError):
            exec(hook.read_text(), scope | {"runner": runner, "step": step})
        return launch(runner, step)

    def note_serving(engine, *arguments):
        sequences = engine.scheduler._sequences
        scope.update(serving=True, engine=engine, sequence_of=lambda chunk: sequences[chunk.sequence_id])
        serve(engine, *arguments)

    if os.environ.get("RELIGHT_TEST_SMALL_MACHINE"):  # its cache then holds one sequence of the full length
        memory.CPU_CACHE = 0
    if sign := os.environ.get("RELIGHT_TEST_SHARING"):
        from tests.support.sharing import share_in_this_process

        share_in_this_process(Path(sign))
    Runner.launch, Engine.serve = launch_after_hook, note_serving
