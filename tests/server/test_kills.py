"""A batch and background streams through the deaths of real servers, as the official SDK sees them."""

import contextlib
import random
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

from tests.support.checkpoints import edited_copy
from tests.support.durable import ENDED, H, jsonl, line, parse, sdk
from tests.support.processes import Server, wait_until


def batch_input(num_lines):
    """Make chats of which one in four has a seed, and some have several samples or a stop string."""

    def body(n):
        fields = {"messages": [{"role": "user", "content": f"Story {n}"}], "max_tokens": 48, "n": 1 + (n % 7 == 0)}
        return fields | {"seed": n if n % 4 == 0 else None, "stop": ["e"] if n % 5 == 0 else None}

    return jsonl(line(n, H, **body(n)) for n in range(num_lines))


def submit(client, num_lines, num_streams, max_tokens):
    file = client.files.create(file=("in.jsonl", batch_input(num_lines)), purpose="batch")
    batch = client.batches.create(input_file_id=file.id, endpoint=H, completion_window="24h")
    settings = {"background": True, "stream": True, "max_output_tokens": max_tokens, "extra_body": {"ignore_eos": True}}
    return batch.id, [client.responses.create(input=f"Tale {n}", **settings) for n in range(num_streams)]


def read_to_the_end(client, is_over, stream, events):
    """Collect a stream's events, and ask for the rest whenever it breaks."""
    while events[-1].type != "response.completed" and not is_over.is_set():
        try:
            name, after = events[0].response.id, events[-1].sequence_number
            with stream or client.responses.retrieve(name, stream=True, starting_after=after) as reading:
                for event in reading:
                    events.append(event)
        except openai.APIError as error:
            assert isinstance(error, openai.APIConnectionError) or "shutting down" in error.message  # noqa: PT017
            time.sleep(0.1)
        stream = None


def run_through(model, folder, signals, *sizes):
    """Return the batch's texts and the streams' texts. The server gets each of `signals` while both are unfinished."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    flags = f"--port={port}", "--seed=5", "--no-standby", "--kv-cache-tokens=96K", "--max-num-seqs=64"
    rng, settings = random.Random(0), {"env": {"XDG_STATE_HOME": str(folder)}}
    with ThreadPoolExecutor(sizes[1]) as pool, contextlib.ExitStack() as at_the_end, contextlib.ExitStack() as running:
        is_over = threading.Event()
        at_the_end.callback(is_over.set)
        server = running.enter_context(Server(model, *flags, **settings))
        client = sdk(server.url)
        batch_id, streams = submit(client, *sizes)
        seen = [[next(each)] for each in streams]
        readers = [pool.submit(read_to_the_end, client, is_over, *each) for each in zip(streams, seen, strict=True)]
        # Each moment is a seeded number of finished lines, so that it falls within the run on a machine of any speed.
        for number, moment in zip(signals, sorted(rng.sample(range(sizes[0] * 4 // 5), len(signals))), strict=True):
            while client.batches.retrieve(batch_id).request_counts.completed < moment:
                time.sleep(0.05)
            counts, num_open = client.batches.retrieve(batch_id).request_counts, sum(not r.done() for r in readers)
            print(
                f"{number.name}: {counts.completed} lines done, {num_open} streams open, {sum(map(len, seen))} events"
            )
            assert num_open
            assert counts.completed < sizes[0]
            for process in server.survivors() if number == signal.SIGKILL else [server.process]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.send_signal(number)
            assert server.process.wait(20) == {signal.SIGKILL: -9, signal.SIGTERM: 0, signal.SIGINT: 130}[number]
            assert "Traceback" not in server.log
            running.close()
            server = running.enter_context(Server(model, *flags, **settings))
        batch = wait_until(
            lambda: time.sleep(0.2) or ((now := client.batches.retrieve(batch_id)).status in ENDED and now), 900
        )
        assert (batch.status, batch.error_file_id) == ("completed", None)
        results = parse(client.files.content(batch.output_file_id).content)
        for reader, events in zip(readers, seen, strict=True):
            reader.result()
            assert [event.sequence_number for event in events] == list(range(len(events)))
            assert events == list(client.responses.retrieve(events[0].response.id, stream=True))
            deltas = (event.delta for event in events if event.type == "response.output_text.delta")
            assert "".join(deltas) == events[-1].response.output_text
    assert [each["custom_id"] for each in results] == list(map(str, range(sizes[0])))
    choices = [[choice["message"]["content"] for choice in each["response"]["body"]["choices"]] for each in results]
    return choices, [events[-1].response.output_text for events in seen]


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    ("signals", "num_lines", "num_streams"),
    [([signal.SIGKILL] * 10, 2000, 20), ([signal.SIGTERM, signal.SIGINT], 400, 4)],
    ids=["ten kills", "clean ends"],
)
def test_every_line_and_every_event_comes_once_with_the_undisturbed_text(
    tiny, tmp_path, signals, num_lines, num_streams
):
    sizes = num_lines, num_streams, 3 * num_lines // 2
    model = edited_copy(tiny, tmp_path / "model", max_position_embeddings=4096)
    expected = run_through(model, tmp_path / "undisturbed", [], *sizes)
    assert run_through(model, tmp_path / "disturbed", signals, *sizes) == expected
    assert len(set(expected[1])) == num_streams
