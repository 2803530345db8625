"""Each vision family against transformers."""

import pytest
import torch

from tests.support.engines import LocalEngine
from tests.support.vision import VISION_VARIANTS, Prompts, VisionOracle, draw, save_vision_variant, words

PROMPTS = [
    [words(40)],
    [words(5), draw(61, 47), words(9)],
    [words(21), draw(33, 90, 1), words(2), draw(200, 23, 2), words(50), draw(1, 1, 3), words(3)],
]


def pictures_of(parts):
    return [part for part in parts if not isinstance(part, list)]


def worst_error(oracle, prompts, records, outcomes):
    errors = [
        oracle.chosen(record.prompt, outcome.tokens, pictures_of(parts)) - torch.tensor(outcome.logprobs)
        for parts, record, outcome in zip(prompts, records, outcomes, strict=True)
    ]
    return float(torch.cat(errors).abs().max())


@pytest.mark.parametrize("name", VISION_VARIANTS)
def test_logprobs_equal_transformers_with_no_image_one_and_several(name, tmp_path):
    folder = save_vision_variant(tmp_path, name)
    maker, oracle = Prompts(folder), VisionOracle(folder)
    for budget in 512, 13:  # every image has more than 13 tokens, or there are several
        records = [maker.record(parts, allowed_ids=tuple(range(3, 300))) for parts in PROMPTS]
        outcomes = LocalEngine(folder, max_num_batched_tokens=budget).run(records)
        error = worst_error(oracle, PROMPTS, records, outcomes)
        print(f"{name}, steps of {budget} tokens: worst error {error:.1e}")
        assert error < 1e-3
