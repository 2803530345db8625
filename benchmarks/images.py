"""What an image costs beside as many tokens of text, and what the tower costs text.

    python -m benchmarks.images qwen3.8-27b

The weights are random. A first token's time runs from the packing of its record, as the front sends it, to the engine's
report; it leaves out only the socket. Each picture is new, so nothing is cached. A second engine, which has no tower,
then repeats the text's figures. Times are medians.
"""

import argparse
import itertools
import json
import multiprocessing
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import msgspec
import PIL.Image
import torch

from benchmarks.towers import TOWERS, save_with_tower
from relight.core.images import Picture, find_spans
from relight.core.messages import Submit
from relight.core.options import EngineOptions
from relight.core.packing import RecordPacker, RecordUnpacker
from relight.core.record import Record, Sampling
from relight.engine.startup.device import choose_platform
from relight.engine.startup.startup import start_engine
from relight.front.checkpoint.config import describe_served
from relight.front.checkpoint.pictures import PictureProcessor

RUNS, WARM_RUNS = 7, 2
QUESTION = 24  # tokens after the image
DECODES, DECODED_TOKENS, DECODED_PROMPT = 8, 40, 64
BOUND = 1.5  # on an image's time to a first token, against the text's


class Bench:
    def __init__(self, folder: Path, options: dict[str, Any]) -> None:
        chosen = EngineOptions(str(folder), load_format="dummy", max_num_seqs=DECODES, **options)
        self.spec = describe_served(folder, chosen)
        self.engine, self.ready = start_engine(chosen, self.spec, choose_platform(chosen, self.spec, []), [])
        self._packer, self._unpacker, self._ids = RecordPacker(), RecordUnpacker(), itertools.count()
        self._rng = random.Random(0)

    def text(self, length: int, max_tokens: int = 1) -> Record:
        prompt = [self._rng.randrange(10, 250) for _ in range(length)]
        return Record(id=next(self._ids), prompt=prompt, sampling=Sampling(max_tokens=max_tokens))

    def with_picture(self, picture: Picture) -> Record:
        assert self.spec.vision
        record = self.text(QUESTION)
        prompt = [piece for piece in picture.pieces if isinstance(piece, int)] + record.prompt
        spans = find_spans(prompt, picture.images, self.spec.vision.image_token)
        return msgspec.structs.replace(record, prompt=prompt, images=spans)

    def run(self, *records: Record) -> list[float]:
        """Return the seconds from the start to each report of tokens."""
        began, times = time.perf_counter(), []
        self._packer.submit(list(records), self._deliver)
        while self.engine.busy:
            if progress := self.engine.advance():
                assert not any(each.error for each in progress), progress
                times.append(time.perf_counter() - began)
        for record in records:
            self._packer.release(record.id)
        return times

    def _deliver(self, message: Submit) -> None:
        for record in self._unpacker.unpack(msgspec.msgpack.decode(msgspec.msgpack.encode(message), type=Submit)):
            self.engine.scheduler.submit(record)


def milliseconds(measure: Callable[[], float]) -> float:
    return 1000 * statistics.median([measure() for _ in range(WARM_RUNS + RUNS)][WARM_RUNS:])


@torch.inference_mode()
def measure(folder: Path, options: dict[str, Any], side: int, length: int | None) -> dict[str, Any]:
    """Measure an engine with its tower, or given the `length` of that one's prompt, without."""
    bench, found = Bench(folder, options | {"language_model_only": length is not None}), {}
    if length is None:
        processor, pictures = PictureProcessor(bench.spec), []

        def process() -> float:
            drawn = PIL.Image.frombytes("RGB", (side, side), random.randbytes(3 * side * side))
            began = time.perf_counter()
            pictures.append(processor.process(drawn))
            return time.perf_counter() - began

        found["preprocessing"] = milliseconds(process)
        length = len(bench.with_picture(pictures[0]).prompt)
        found["image"] = milliseconds(lambda: bench.run(bench.with_picture(pictures.pop()))[0])
    found["text"] = milliseconds(lambda: bench.run(bench.text(length))[0])
    for count in 1, DECODES:
        times = bench.run(*(bench.text(DECODED_PROMPT, DECODED_TOKENS) for _ in range(count)))
        found[f"decodes of {count}"] = 1000 * statistics.median(b - a for a, b in itertools.pairwise(times))
    return found | {"length": length, "device": bench.ready.device_name, "cache": bench.ready.cache_tokens}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape", choices=TOWERS)
    parser.add_argument("--side", type=int, default=1024, help="The picture's width and height in pixels.")
    parser.add_argument("--options", type=json.loads, default={}, help="JSON with more of the engine's options.")
    arguments = parser.parse_args()
    options = {"device": "cuda", "max_model_len": 32768} | arguments.options
    # Each engine has a process of its own, which gives all of its memory back.
    pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1)
    with tempfile.TemporaryDirectory() as name, pool:
        folder = save_with_tower(Path(name), arguments.shape)
        seeing = pool.submit(measure, folder, options, arguments.side, None).result()
        ratio = seeing["image"] / seeing["text"]
        print(f"{arguments.shape} on {seeing['device']}, {arguments.side} x {arguments.side} pixels")
        print(f"preprocessing: {seeing['preprocessing']:.1f} ms")
        print(f"first token after {seeing['length']} tokens with the image: {seeing['image']:.1f} ms")
        print(f"that is {ratio:.2f} times the text's, {'within' if ratio <= BOUND else 'ABOVE'} {BOUND}", flush=True)
        blind = pool.submit(measure, folder, options, arguments.side, seeing["length"]).result()
    print(f"{'text alone':32}{'with the tower':>16}{'without':>12}")
    rows = {"text": "first token, ms", **{f"decodes of {n}": f"a step of {n} decodes, ms" for n in (1, DECODES)}}
    for key, label in rows.items():
        print(f"{label:32}{seeing[key]:16.2f}{blind[key]:12.2f}")
    print(f"{'tokens in the KV cache':32}{seeing['cache']:16,}{blind['cache']:12,}")


if __name__ == "__main__":
    main()
