"""The engine process: `python -m relight.engine FOLDER FRONT_PID`. The front starts it; users never do."""

import gc
import os
import shutil
import sys
import threading
import time
from pathlib import Path

from relight.core.errors import StartupError, brief
from relight.core.link import Link
from relight.core.messages import Refused, Start


def exit_with_front(front_pid: int, folder: Path) -> None:
    # A pipe would not do: a process that the front has forked would keep it open.
    while os.getppid() == front_pid:
        time.sleep(0.2)
    shutil.rmtree(folder, ignore_errors=True)
    os._exit(1)


def main(folder: Path, front_pid: int) -> None:
    threading.Thread(target=exit_with_front, args=(front_pid, folder), daemon=True).start()
    link = Link.to_front(folder)

    # These take seconds to import, which pass while the front reads the checkpoint's folder.
    import torch

    from relight.engine.start.device import choose_platform
    from relight.engine.start.startup import start_engine

    while not isinstance(start := link.receive(60), Start):
        pass
    notices: list[str] = []
    with torch.inference_mode():
        try:
            platform = choose_platform(start.options, start.spec, notices)
            engine, ready = start_engine(start.options, start.spec, platform, notices)
        except (StartupError, torch.OutOfMemoryError) as error:
            link.send(Refused(str(error) if isinstance(error, StartupError) else f"cannot start: {brief(error)}"))
            link.close(linger=5)
            sys.exit(1)
        gc.freeze()  # a full collection would walk all of torch's objects in the middle of a step
        link.send(ready)
        engine.serve(link)


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
