"""One fault under running streams, on any device, with all that a take-over promises measured."""

import itertools
import signal
import time
from typing import NamedTuple

from tests.support.checkpoints import ids
from tests.support.faults import hit, pid_of
from tests.support.processes import wait_until
from tests.support.streams import Streams

# This notes how many tokens each stream with some output computes again.
NOTE_RECOMPUTED = """\
sequences = [engine.scheduler._sequences[chunk.sequence_id] for chunk in step.chunks]
again = [len(each.tokens) - 1 - chunk.start for each, chunk in zip(sequences, step.chunks) if each.kv.has_output]
with open({file!r}, "a") as file:
    print(*again, file=file)
"""
# Ordinary writes within the cache, which stand for a wild kernel's.
DAMAGE = """\
disarm()
pages = runner.shard.store.as_pages()
running = engine.scheduler._running.sequences
held = [block.pages[-1] for each in running for block in each.kv.groups[0].blocks[:3:2]]
pages[held[0]] = 0
pages[held[3], -1, 5] += 1 << 14
pages[held[4]], pages[held[6]] = pages[held[6]].clone(), pages[held[4]].clone()
engine.scheduler.cache.host._headers.device._headers[held[-1], :, 20] ^= 1
torch.cuda.is_available() and torch.cuda.synchronize()
os._exit(1)
"""


class Outcome(NamedTuple):
    outputs: list
    longest_pause: float  # of any stream, from the fault on
    most_recomputed: int  # by any stream
    idle_hit: int  # of a prompt of 200 tokens
    recovery: dict


def take_over(server, hook, bodies, fault, file, *, beside="pass"):
    """`fault` is "kill", "assert" or "damage". The engine runs the code `beside` before each step."""

    def cached():
        return server.complete(idle, max_tokens=1)["usage"]["prompt_tokens_details"]["cached_tokens"]

    standby, idle = pid_of(server, "standby"), ids(200, time.monotonic())
    file.write_text("")
    hook.arm(beside)
    streams = Streams(server, bodies).moving(35)
    assert cached() == 0
    note = NOTE_RECOMPUTED.format(file=str(file)).replace("\n", "\n    ")
    hook.arm(DAMAGE if fault == "damage" else f"{beside}\nif step.admitted:\n    {note}")
    began = time.time()
    if fault != "damage":
        hit(server, "engine", signal.SIGKILL if fault == "kill" else signal.SIGUSR2)
    # Asking the server meanwhile would slow its recovery.
    wait_until(lambda: all(reply.times[-1] > began + 0.2 or reply.finish_reason for reply in streams.replies))
    wait_until(lambda: pid_of(server, "engine") == standby)
    idle_hit = cached()  # In a full cache the streams soon evict it, with or without a fault.
    outputs = streams.outputs()
    hook.disarm()
    pauses = (b - a for reply in streams.replies for a, b in itertools.pairwise(reply.times) if b > began)
    most_recomputed = max(map(int, file.read_text().split()), default=None)
    return Outcome(outputs, max(pauses), most_recomputed, idle_hit, server.status()["last_recovery"])
