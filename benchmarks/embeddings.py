"""How fast a model of BGE-large's shape embeds texts of mixed lengths, beside sentence-transformers in the same run.

    python -m benchmarks.embeddings
    python -m benchmarks.embeddings --device cpu --layers 2 --texts 64

Both load the same random weights, in float16 on a GPU. A text has 8 to 512 tokens, uniform in the logarithm. Times are
medians by the wall clock, from strings to one array on the host. sentence-transformers gets its best batch size.
"""

import argparse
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
BATCH_SIZES, WARM_UP_TEXTS = (32, 128, 512), 2048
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


def measure(embed: Callable[[list[str]], np.ndarray], texts: list[str], runs: int) -> tuple[float, np.ndarray]:
    """Return the median seconds of a call, and its vectors."""
    vectors, seconds = embed(texts[:WARM_UP_TEXTS]), []
    for _ in range(runs):
        began = time.perf_counter()
        vectors = embed(texts)
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds), vectors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["cuda", "cpu"], default="cuda")
    parser.add_argument("--layers", type=int, default=24)
    parser.add_argument("--texts", type=int, default=16384)
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    texts, dtype = make_texts(args.texts), "float16" if args.device == "cuda" else "float32"
    with tempfile.TemporaryDirectory() as root:
        model = save_model(Path(root), args.layers)
        with LLM(model, device=args.device, dtype=dtype) as llm:
            own, found = measure(partial(embed, llm), texts, args.runs)
            device_name = llm.engine_info.device_name
        other = SentenceTransformer(model, device=args.device, model_kwargs={"dtype": getattr(torch, dtype)})
        by_size = {size: measure(partial(other.encode, batch_size=size), texts, args.runs) for size in BATCH_SIZES}
    best, expected = min(by_size.values(), key=lambda measured: measured[0])
    cosine = float((found * expected / np.linalg.norm(expected.astype(np.float32), axis=1)[:, None]).sum(1).min())
    result = {
        "device": device_name,
        "tokens": sum(2 + len(text.split()) for text in texts),
        "relight_texts_per_second": round(len(texts) / own, 1),
        "sentence_transformers_texts_per_second": {size: round(len(texts) / x, 1) for size, (x, _) in by_size.items()},
        "speedup": round(best / own, 2),
        "lowest_cosine": round(cosine, 6),
    }
    print(json.dumps(result))
    if not cosine >= MIN_COSINE:
        raise SystemExit(f"the vectors differ: the lowest cosine is {cosine}")


if __name__ == "__main__":
    main()
