"""An estimate of what a replica has cached, made from what it was given and what it generated."""

import bisect
from array import array
from collections import OrderedDict
from collections.abc import Sequence

from relight.core.images import ImageSpan

SPAN = 32  # tokens to a key


def keyed_prompt(prompt: list[int], images: Sequence[ImageSpan]) -> list[int]:
    """Return a prompt, with a number from each image's hash in place of the image's first token."""
    if not images:
        return prompt
    tokens = prompt.copy()
    for span in images:
        tokens[span.start] = int.from_bytes(span.image.hash[:7])
    return tokens


def span_keys(parent: int, tokens: list[int]) -> Sequence[int]:
    """Make a key for each full span, which names all tokens up to its end. A collision only costs a worse route."""
    spans = zip(*[iter(tokens)] * SPAN, strict=False)
    return array("q", [parent := hash((parent, span)) for span in spans])


class PrefixIndex:
    def __init__(self, num_tokens: int) -> None:
        self._capacity = num_tokens // SPAN
        self._keys: OrderedDict[int, None] = OrderedDict()  # least recently used first

    def find(self, keys: Sequence[int]) -> int:
        """Count how many of `keys`, from the first, are in the index."""
        return bisect.bisect(keys, False, key=lambda key: key not in self._keys)

    def use(self, keys: Sequence[int]) -> None:
        # Last first, as in the engine: a sequence's end is evicted before its beginning, which `find` relies on.
        known = self._keys
        for key in reversed(keys):
            known[key] = None
            known.move_to_end(key)
        for _ in range(len(known) - self._capacity):
            known.popitem(last=False)
