import msgspec
import pytest
from msgspec.structs import replace

from relight.core.images import Image, ImageSpan
from relight.core.messages import Submit
from relight.core.packing import RecordPacker, RecordUnpacker
from relight.core.record import Record, Sampling

RULES = Sampling(max_tokens=4, allowed_ids=tuple(range(100_000)), logit_bias={3: 1.0}, stop_ids=frozenset([2]))


class Wire:
    def __init__(self):
        self.packer, self.unpacker, self.sizes = RecordPacker(), RecordUnpacker(), []

    def carry(self, records):
        sent = []
        self.packer.submit(records, lambda message: sent.append(msgspec.msgpack.encode(message)))
        self.sizes.append(len(sent[0]))
        return self.unpacker.unpack(msgspec.msgpack.decode(sent[0], type=Submit))


def samples(first_id, count, prompt):
    return [Record(id=i, prompt=prompt, sampling=replace(RULES, max_tokens=i + 1)) for i in range(first_id, count)]


def test_what_samples_share_is_sent_and_held_once():
    wire, prompt = Wire(), list(range(5000))
    first, second = samples(0, 256, prompt), samples(256, 512, prompt)
    received = wire.carry(first) + wire.carry(second)
    assert received == first + second
    assert len({id(each.sampling.allowed_ids) for each in received}) == len({id(each.prompt) for each in received}) == 1
    assert wire.sizes[0] < 500_000
    assert wire.sizes[1] < 50_000


def test_a_prompt_that_was_sent_ahead_is_not_sent_again_and_an_unused_one_is_dropped():
    wire, used, unused = Wire(), list(range(5000)), [7]
    wire.packer.send_ahead([used, unused, used], wire.unpacker.unpack)
    assert list(wire.unpacker._prompts.values()) == [used, unused]
    records = [Record(id=0, prompt=used, sampling=Sampling(max_tokens=1))]
    assert wire.carry(records) == records
    assert wire.sizes[0] < 1000
    assert list(wire.unpacker._prompts.values()) == [used]


def test_a_part_stays_until_its_last_record_has_left():
    wire, prompt = Wire(), [1, 2, 3]
    wire.carry(samples(0, 2, prompt))
    wire.packer.release(0)
    wire.carry([Record(id=2, prompt=[9], sampling=Sampling(max_tokens=1))])
    assert wire.carry(samples(3, 4, prompt)) == samples(3, 4, prompt)
    assert wire.sizes[-1] < 1000
    for record_id in 1, 2, 3:
        wire.packer.release(record_id)
    wire.carry([Record(id=4, prompt=[8], sampling=Sampling(max_tokens=1))])
    assert list(wire.unpacker._prompts.values()) == [[8]]
    assert len(wire.unpacker._rules) == 1


def test_a_message_that_was_not_sent_leaves_no_trace():
    def refuse(message):
        raise MemoryError

    wire, records = Wire(), samples(0, 2, [1, 2, 3])
    with pytest.raises(MemoryError):
        wire.packer.submit(records, refuse)
    assert wire.carry(records) == records


def test_an_image_is_sent_once_for_all_prompts_that_have_it_and_dropped_after_the_last():
    def with_image(record_id, start):
        image = Image(hash=b"cat", rows=1, columns=1, pixels=bytes(100_000), levels=b"")
        return Record(id=record_id, prompt=[7] * 9, images=(ImageSpan(start, image),), sampling=Sampling(max_tokens=1))

    wire, records = Wire(), [with_image(number, number) for number in range(4)]
    received = wire.carry(records[:2]) + wire.carry(records[2:3])
    for number in range(3):
        wire.packer.release(number)
    received += wire.carry(records[3:])  # a chat's next turn
    assert received == records
    assert [size // 100_000 for size in wire.sizes] == [1, 0, 0]
    assert len({id(each.images[0].image) for each in received}) == 1
    wire.packer.release(3)
    wire.carry([])
    assert wire.unpacker._images == {}
