"""No mixed graph is so large that its pool would have to hold a dequantized weight."""

import pytest

from tests.support.engines import LocalEngine
from tests.support.quantized import STAYS_PACKED


@pytest.mark.parametrize(
    ("quantization", "fp8_gemms", "expected"), [(None, True, 1024), ("fp8", True, 1024), ("fp8", False, 512)]
)
def test_only_weights_that_gemms_take_as_they_are_allow_the_largest_graphs(tiny, quantization, fp8_gemms, expected):
    platform = STAYS_PACKED | {"fp8_gemms": fp8_gemms}
    engine = LocalEngine(tiny, quantization=quantization, max_num_batched_tokens=2048, platform=platform)
    assert engine.ready.graph_tokens == expected
