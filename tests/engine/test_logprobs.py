import pytest
import torch

from relight.engine.sampling.logprobs import PendingLogprobs
from relight.ops import reference


@pytest.mark.parametrize("others_want", [0, 5, 300])
def test_equal_logits_are_listed_by_id_whatever_the_other_rows_ask_for(others_want):
    torch.manual_seed(0)
    logits = torch.randint(-9, -3, (2, 300)).to(torch.bfloat16)
    logits[0, 250] = 1
    mine, _ = PendingLogprobs(reference, logits, torch.tensor([7, 7], dtype=torch.int32), [4, others_want]).read()
    expected = logits[0].float().log_softmax(0)
    assert mine.top_ids == expected.argsort(descending=True, stable=True)[:4].tolist()
    assert [mine.logprob, *mine.top_logprobs] == pytest.approx(expected[[7, *mine.top_ids]].tolist(), abs=1e-5)
    assert mine.rank == 1 + (expected > expected[7]).sum()
