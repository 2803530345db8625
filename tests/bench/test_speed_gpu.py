"""The least speed of one stream on an H100, for the shapes of Gemma 4 and gpt-oss."""

import json

import pytest

from relight.bench.offline import measure
from relight.bench.workloads import SHAPES
from tests.support.tensors import on_hopper

pytestmark = [pytest.mark.gpu, on_hopper]


@pytest.mark.parametrize(("shape", "least"), [("gemma4-31b", 44), ("gemma4-26b-a4b", 220), ("gpt-oss-20b", 300)])
def test_tokens_per_second_of_one_stream(tmp_path, shape, least):
    (tmp_path / "config.json").write_text(json.dumps(SHAPES[shape]))
    options = {"device": "cuda", "load_format": "dummy", "skip_tokenizer_init": True}
    [result] = measure(str(tmp_path), shape, ["single"], runs=3, peer=None, full_cache=False, options=options)
    print(result)
    assert result.figure >= least
