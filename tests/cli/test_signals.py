"""Each case is a place where a signal can land while a library is being imported."""

import signal
import sys

import pytest

from tests.support.processes import run

COMMAND = """
import asyncio, signal, time
from relight.cli import main, serve

def send():
    signal.raise_signal({number})

class Sends:
    def __del__(self):
        send()

def in_an_exec():
    exec("send()")

def in_a_finalizer():
    Sends()

def under_a_bare_except():
    try:
        send()
    except BaseException:
        pass

def where_errors_are_translated():
    try:
        send()
    except BaseException as error:
        raise ImportError("cannot load") from error

def in_a_task():
    async def task():
        send()
        await asyncio.sleep(60)

    async def parent():
        await asyncio.wait([asyncio.create_task(task())])

    asyncio.run(parent())

def run(arguments):
    try:
        {place}()
        time.sleep(60)
    finally:
        time.sleep({cleanup})
        print("cleaned up")

serve.run = run
raise SystemExit(main(["serve", "model"]))
"""
PLACES = ["in_an_exec", "in_a_finalizer", "under_a_bare_except", "where_errors_are_translated", "in_a_task"]


def run_signalled(folder, sent, place, cleanup=0):
    (folder / "command.py").write_text(COMMAND.format(number=int(sent), place=place, cleanup=cleanup))
    return run([sys.executable, "-m", "command"], timeout=20, cwd=folder)


@pytest.mark.parametrize("place", PLACES)
@pytest.mark.parametrize(("sent", "status"), [(signal.SIGTERM, 0), (signal.SIGINT, 130)])
def test_a_signal_ends_the_command_quietly_wherever_it_lands(tmp_path, place, sent, status):
    assert run_signalled(tmp_path, sent, place) == (status, "cleaned up\n", "")


def test_a_slow_cleanup_is_not_cut_short(tmp_path):
    assert run_signalled(tmp_path, signal.SIGTERM, "send", cleanup=1.2) == (0, "cleaned up\n", "")
