import pytest
import torch


@pytest.fixture(autouse=True)
def _give_memory_back():
    """Several of pytest's workers share a card, and a few tests take a fifth of it.

    These tests are too many for the garbage collection in `_leave_the_card_empty`.
    """
    yield
    torch.cuda.empty_cache()
