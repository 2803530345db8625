"""How fast a model of BGE-large's shape embeds texts of mixed lengths, beside sentence-transformers in the same run.

    python -m benchmarks.embeddings
    python -m benchmarks.embeddings --device cpu --layers 2 --texts 64

Both load the same random weights, in float16 on a GPU. A text has 8 to 512 tokens, uniform in the logarithm. Times are
medians by the wall clock, from strings to one array on the host. sentence-transformers gets its best batch size.
"""

import argparse
import gc
import itertools
import json
import math
import random
import statistics
import string
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Normalize, Pooling, Transformer
from transformers import BertConfig, BertModel, BertTokenizer

from relight import LLM

WIDTH, MIN_TOKENS, MAX_TOKENS = 1024, 8, 512
SPECIAL = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
WORDS = ["".join(letters) for letters in itertools.product(string.ascii_lowercase[:13], repeat=4)]  # a token each
MIN_COSINE = 0.999  # between the two libraries' vectors; below it, the times would not be of the same work


def save_model(root: Path, num_layers: int) -> str:
    sizes = {"hidden_size": WIDTH, "intermediate_size": 4 * WIDTH, "num_attention_heads": 16}
    torch.manual_seed(0)
    BertModel(BertConfig(num_hidden_layers=num_layers, **sizes)).save_pretrained(root / "bert")
    BertTokenizer({word: index for index, word in enumerate(SPECIAL + WORDS)}).save_pretrained(root / "bert")
    modules = [Transformer(str(root / "bert"), max_seq_length=MAX_TOKENS), Pooling(WIDTH, "cls"), Normalize()]
    SentenceTransformer(modules=modules, device="cpu").save(str(root / "model"), create_model_card=False)
    return str(root / "model")


def make_texts(count: int) -> list[str]:
    rng = random.Random(0)
    lengths = (round(math.exp(rng.uniform(math.log(MIN_TOKENS), math.log(MAX_TOKENS)))) for _ in range(count))
    return [" ".join(rng.choices(WORDS, k=length - 2)) for length in lengths]


def embed(llm: LLM, texts: list[str]) -> np.ndarray:
    return np.stack([each.outputs.data for each in llm.embed(texts, use_tqdm=False)])


def time_in_turn(calls: dict[str, Callable[[], np.ndarray]], runs: int) -> dict[str, float]:
    """Return the median seconds of each call."""
    seconds: dict[str, list[float]] = {name: [] for name in calls}
    for _, (name, call) in itertools.product(range(runs), calls.items()):
        gc.collect()  # so that no call pays for another's garbage
        began = time.perf_counter()
        call()
        seconds[name].append(time.perf_counter() - began)
        print(f"{name}: {seconds[name][-1]:.2f} s", flush=True)
    return {name: statistics.median(each) for name, each in seconds.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--layers", type=int, default=24)
    parser.add_argument("--texts", type=int, default=16384)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[32, 128, 512], help="Of sentence-transformers.")
    args = parser.parse_args()
    texts, dtype = make_texts(args.texts), "float16" if args.device == "cuda" else "float32"
    with tempfile.TemporaryDirectory() as root:
        model = save_model(Path(root), args.layers)
        other = SentenceTransformer(model, device=args.device, model_kwargs={"dtype": getattr(torch, dtype)})
        calls = {f"batches of {size}": partial(other.encode, texts, batch_size=size) for size in args.batch_sizes}
        with LLM(model, device=args.device, dtype=dtype) as llm:
            calls["relight"] = partial(embed, llm, texts)
            # This is also the warm-up. torch's attention may compile a kernel for each new length of a batch.
            expected, *_, found = [call() for call in calls.values()]
            seconds, device_name = time_in_turn(calls, args.runs), llm.engine_info.device_name
    cosine = float((found * expected / np.linalg.norm(expected.astype(np.float32), axis=1)[:, None]).sum(1).min())
    result = {
        "device": device_name,
        "tokens": sum(2 + len(text.split()) for text in texts),
        "texts_per_second": {name: round(len(texts) / each, 1) for name, each in seconds.items()},
        "speedup": round(min(each for name, each in seconds.items() if name != "relight") / seconds["relight"], 2),
        "lowest_cosine": round(cosine, 6),
    }
    print(json.dumps(result))
    if not cosine >= MIN_COSINE:
        raise SystemExit(f"the vectors differ: the lowest cosine is {cosine}")


if __name__ == "__main__":
    main()
