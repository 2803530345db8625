"""A built-in shape over HTTP: the `batch` workload, and SLO attainment under Poisson arrivals.

    python -m benchmarks.serving llama-8b --batch 3
    python -m benchmarks.serving llama-8b --rates 12 16 20 --budgets 512 2048

The weights are random, and the tokenizer is made up and of full size, so that the front has its text to make.
"""

import argparse
import json
import math
import statistics
import string
import tempfile
from itertools import islice, product
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast, __version__

from relight.bench.local_server import local_server
from relight.bench.serve.run import measure, sweep
from relight.bench.workloads import SHAPES

POISSON = {"random_input_len": 1024, "random_output_len": 256, "goodput": ["ttft:250", "tpot:20"]}


def save_model(config: dict, folder: Path) -> None:
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    words = ("Ġ" + "".join(letters) for letters in product(string.ascii_lowercase, repeat=4))
    names = ["<unk>", "<s>", "</s>", *sorted(alphabet), *islice(words, config["vocab_size"] - len(alphabet) - 3)]
    backend = Tokenizer(models.BPE({name: token for token, name in enumerate(names)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>").save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(config | {"transformers_version": __version__}))


def batch(url: str, runs: int) -> None:
    _warm_up, *results = sweep([math.inf] * (1 + runs), base_url=url, workload="batch")
    assert not any(result["failed"] or result["total_cached_tokens"] for result in results)
    rates = [round(result["output_throughput"]) for result in results]
    merged = results[-1]["total_output_tokens"] / results[-1]["total_chunks"]
    print(f"batch: {statistics.median(rates):,} output tokens/s, the median of {rates}; {merged:.2f} tokens a chunk")


def poisson(url: str, rate: float, seconds: float) -> None:
    result = measure(rate, base_url=url, skip_tokenizer_init=True, num_prompts=round(rate * seconds), **POISSON)
    times = (
        f"{name} {result[f'median_{name}_ms']:.1f} / {result[f'p99_{name}_ms']:.1f}" for name in ("ttft", "tpot", "itl")
    )
    print(f"{rate:g}/s: attainment {result['slo_attainment']:.1%}, {result['failed']} failed; median / p99 ms:", *times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("--batch", type=int, default=0, metavar="RUNS", help="Runs of `batch`, after a warm-up.")
    parser.add_argument("--rates", type=float, nargs="+", default=[], help="Requests a second.")
    parser.add_argument("--seconds", type=float, default=30, help="How long requests arrive at each rate.")
    parser.add_argument("--budgets", type=int, nargs="+", default=[None], help="Step budgets, a server for each.")
    arguments, flags = parser.parse_known_args()  # the others are the server's
    with tempfile.TemporaryDirectory() as folder:
        save_model(SHAPES[arguments.shape], Path(folder))
        for budget in arguments.budgets:
            own = [f"--max-num-batched-tokens={budget}"] if budget else []
            with local_server(folder, ["--load-format=dummy", *own, *flags]) as server:
                print(f"{arguments.shape}, step budget {budget or 'by default'}")
                if arguments.batch:
                    batch(server.url, arguments.batch)
                for rate in arguments.rates:
                    poisson(server.url, rate, arguments.seconds)


if __name__ == "__main__":
    main()
