"""What structured output costs: the same outputs' lengths, free and under a JSON schema.

python -m benchmarks.masks llama-8b
"""

import statistics
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.serving import save_model
from relight import LLM, SamplingParams, StructuredOutputsParams
from relight.bench.workloads import SHAPES

TOKENS, RUNS = 256, 3
ENDLESS = StructuredOutputsParams(json={"type": "array", "items": {"type": "string"}, "minItems": TOKENS})


def rate(llm: LLM, sequences: int, **settings: object) -> float:
    """Return the median rate, which leaves out a first run that loads kernels or compiles the schema."""
    return statistics.median(_run(llm, sequences, **settings) for _ in range(RUNS))


def _run(llm: LLM, sequences: int, **settings: object) -> float:
    began = time.perf_counter()
    [output] = llm.generate([10] * 16, SamplingParams(n=sequences, max_tokens=TOKENS, **settings), use_tqdm=False)
    assert {len(sample.token_ids) for sample in output.outputs} == {TOKENS}
    return sequences * TOKENS / (time.perf_counter() - began)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        save_model(SHAPES[sys.argv[1]], Path(folder))
        with LLM(folder, load_format="dummy") as llm:
            for count in 1, 128:
                free, shaped = rate(llm, count, ignore_eos=True), rate(llm, count, structured_outputs=ENDLESS)
                print(f"{count} sequences: {free:,.0f} tokens/s free, and {shaped:,.0f} under the schema")
