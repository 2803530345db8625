import pytest

from relight.core.errors import StartupError
from relight.dropin.options import resolve


def options(**given):
    return resolve("model", given).options


def test_each_stage_has_its_own_sizes_or_else_the_common_ones():
    split = options(decode_instances=2, context_tensor_parallel_size=4, decoding_max_batch_size=9, max_num_seqs=5)
    sizes = [(role, own.tensor_parallel_size, own.max_num_seqs, own.is_split) for role, own in split.replicas]
    assert sizes == [("prefill", 4, 5, False), ("decode", 1, 9, False), ("decode", 1, 9, False)]
    assert split.total_ranks == 6


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"prefill_instances": 0}, "prefill_instances must be an integer from 1"),
        ({"decode_instances": 10**12}, "come to 1000000000001 ranks, and the most is 256"),
        ({"decode_tensor_parallel_size": 300}, "the most is 256"),
        ({"prefill_instances": 1, "data_parallel_size": 2}, "give prefill_instances and decode_instances"),
        ({"prefill_instances": 1, "data_parallel_routing": "load"}, "a stage of several instances"),
        ({"context_max_batch_size": 1, "prefill_max_num_seqs": 2}, "another name for prefill_max_num_seqs"),
        ({"max_num_seqs": 4, "prefill_max_num_seqs": 2, "decode_max_num_seqs": 2}, "max_num_seqs would have no effect"),
    ],
)
def test_what_cannot_hold_is_refused(given, message):
    with pytest.raises(StartupError, match=message):
        options(**given)
