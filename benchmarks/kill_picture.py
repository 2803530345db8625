"""Draws the README's picture: when each stream's text reaches its client, while the engine is killed.

    python -m benchmarks.kill_picture docs/kill.png

The streams run once undisturbed, and once more with the kill. If any of them then fails or has other text, the script
draws nothing and exits with status 1.
"""

import argparse
import asyncio
import itertools
import time
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure

from relight.bench.client import Reply, connect, fetch_status, stream
from relight.bench.local_server import LocalServer, local_server

TOPICS = "lighthouses", "bread", "the moon", "chess", "bees", "trains", "volcanoes", "libraries"
TOKENS = 64
# These two count pieces of text and not seconds, so that the picture has the same shape on any processor.
STAGGER = 2  # that a stream has when the next one starts
BEFORE_THE_KILL = 8  # that the last stream has
PATIENCE = 600  # seconds
BEFORE, AFTER, KILL, QUIET = "#2f6fb3", "#c9540a", "#b92b27", "#6b665e"


class Run(NamedTuple):
    replies: list[Reply]
    began: float  # these three are in seconds since the epoch
    killed: float
    recovered: float


async def wait_for_text(reply: Reply, num_pieces: int) -> None:
    async with asyncio.timeout(PATIENCE):
        while len(reply.times) < num_pieces and not reply.error:
            await asyncio.sleep(0.005)


async def measure(server: LocalServer) -> Run:
    async with connect(server.url, PATIENCE) as session:

        async def ask(index: int, replies: list[Reply]) -> Reply:
            if index:
                await wait_for_text(replies[index - 1], STAGGER)
            body = {"messages": [{"role": "user", "content": f"Tell me about {TOPICS[index]}."}], "seed": index}
            body |= {"temperature": 0.7, "max_tokens": TOKENS, "ignore_eos": True}
            return await stream(session, body, replies[index], route="/v1/chat/completions")

        while not any(
            each["role"] == "standby" and each["ready"] for each in (await fetch_status(session))["processes"]
        ):
            await asyncio.sleep(0.1)
        expected = [Reply() for _ in TOPICS]
        await asyncio.gather(*(ask(index, expected) for index in range(len(TOPICS))))
        [engine] = (each for child, each in server.children(await fetch_status(session)) if child["role"] == "engine")

        replies, began = [Reply() for _ in TOPICS], time.time()
        streams = asyncio.gather(*(ask(index, replies) for index in range(len(TOPICS))))
        await wait_for_text(replies[-1], BEFORE_THE_KILL)
        killed = time.time()
        engine.kill()
        await streams
        recovery = (await fetch_status(session))["last_recovery"]

    if error := next((reply.error for reply in expected + replies if reply.error), None):
        raise SystemExit(f"a stream failed: {error}")
    if [reply.text for reply in replies] != [reply.text for reply in expected]:
        raise SystemExit("a stream's text differs from the undisturbed run's")
    if not recovery or not all(reply.times[0] < killed < recovery["ended"] < reply.times[-1] for reply in replies):
        raise SystemExit("some streams were not running at the kill; lower STAGGER, or raise TOKENS")
    return Run(replies, began, killed, recovery["ended"])


def longest_pause(run: Run) -> float:
    """Return the longest time for which the kill left a stream without text."""
    gaps = (pair for reply in run.replies for pair in itertools.pairwise(reply.times))
    return max(end - start for start, end in gaps if start <= run.recovered < end)


def draw(run: Run) -> Figure:
    figure = Figure(figsize=(9, 3), dpi=160, layout="constrained")
    axes = figure.subplots()
    for row, reply in enumerate(run.replies):
        colours = [BEFORE if moment <= run.recovered else AFTER for moment in reply.times]
        axes.vlines([moment - run.began for moment in reply.times], row - 0.3, row + 0.3, colours, linewidth=1.6)
    kill = run.killed - run.began
    axes.axvline(kill, color=KILL, linestyle="--", linewidth=1)
    for text, offset, side, colour in (
        ("The engine gets SIGKILL", -6, "right", KILL),
        (f"After a pause of {longest_pause(run):.2f} s, every stream goes on with the same text", 6, "left", AFTER),
    ):
        axes.annotate(text, (kill, -0.9), (offset, 0), textcoords="offset points", ha=side, va="center", color=colour)
    axes.set_yticks(range(len(TOPICS)), [f"stream {index + 1}" for index in range(len(TOPICS))])
    axes.set(xlim=0, ylim=(len(TOPICS) - 0.4, -1.4))
    axes.set_xlabel("Seconds. Each mark is a piece of text that reaches its client.", color=QUIET)
    axes.tick_params(colors=QUIET, left=False)
    axes.spines[["left", "top", "right"]].set_visible(False)
    return figure


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("picture", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    arguments = parser.parse_args()
    with local_server(arguments.model, ["--max-model-len=1024"]) as server:
        run = asyncio.run(measure(server))
    draw(run).savefig(arguments.picture)
    print(f"{len(run.replies)} streams kept their text, and paused for at most {longest_pause(run):.2f} s")


if __name__ == "__main__":
    main()
