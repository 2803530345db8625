import pytest
import torch


@pytest.fixture(autouse=True)
def _give_memory_back():
    """Several of pytest's workers share a card, and a few tests take a fifth of it."""
    yield
    torch.cuda.empty_cache()
