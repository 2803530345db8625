import pytest
import torch

from relight.ops import reference
from tests.support.tensors import DEVICE

pytest.importorskip("triton")
from relight.ops import kernels


def random_words(num_pages, num_parts, num_heads, num_spans, run):
    """In the store's order, in which a page's parts lie far apart."""
    shape, generator = (num_parts, num_pages, num_heads, num_spans, run), torch.Generator().manual_seed(0)
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32, generator=generator).transpose(0, 1)


@pytest.mark.parametrize("shape", [(3, 2, 1, 1, 32), (4, 3, 7, 4, 640), (2, 2, 3, 2, 8192)])
def test_the_kernel_gives_the_bits_of_the_reference(shape):
    words, pages, spans = random_words(*shape), torch.tensor([1, 0, 1]), torch.tensor([0, 0, shape[3] - 1])
    found = kernels.checksum_spans(*(each.to(DEVICE) for each in (words, pages, spans)))
    assert torch.equal(found.cpu(), reference.checksum_spans(words, pages, spans))


@pytest.mark.gpu
def test_the_parts_of_a_page_may_lie_more_than_8_gib_apart():
    words = torch.empty(2, 2**21 + 1, 1, 1, 1024, dtype=torch.int32, device=DEVICE).transpose(0, 1)
    words[-1].random_()
    last = torch.tensor([[2**21], [0]], device=DEVICE)
    assert kernels.checksum_spans(words, *last) == reference.checksum_spans(words, *last)


def swap(words, one, other):
    words[one], words[other] = words[other].clone(), words[one].clone()


@pytest.mark.parametrize(
    "damage",
    [
        lambda page: page[1, 2, 1, 5].bitwise_xor_(1),
        lambda page: page[0, 0, 1, :4].bitwise_xor_(-(2**31)),
        lambda page: page[:, :, 1].zero_(),
        lambda page: swap(page, (0, 0, 1, 0), (0, 0, 1, 1)),
        lambda page: swap(page, (0, 0), (0, 1)),
        lambda page: swap(page, 0, 1),
    ],
    ids=["a bit", "four signs", "zeros", "two words swapped", "two heads", "keys and values"],
)
def test_a_checksum_depends_on_every_word_of_its_span_and_on_their_order(damage):
    words, page_and_span = random_words(2, 2, 3, 2, 16), torch.tensor([[1], [1]])
    before = reference.checksum_spans(words, *page_and_span)
    words[0].zero_()
    words[1, :, :, 0].zero_()
    assert reference.checksum_spans(words, *page_and_span) == before
    damage(words[1])
    assert reference.checksum_spans(words, *page_and_span) != before
