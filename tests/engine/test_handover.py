"""A real sender and a real receiver in one process, by shared memory and over TCP, with a front that the tests play."""

import contextlib
import socket
import statistics
import threading

import pytest
import torch
from msgspec.structs import replace

from relight.core import sockets
from relight.engine.kv_transfer import checksums, reader, wire
from tests.support.checkpoints import ids, save_llama
from tests.support.engines import MODES, record
from tests.support.handover import Pair, pages_of
from tests.support.processes import wait_until


@pytest.fixture(
    scope="module", params=["mapped", "tcp", "between machines", pytest.param("gpu", marks=pytest.mark.gpu)]
)
def pair(request, tiny):
    options = MODES["gpu"] if request.param == "gpu" else {}
    pair = Pair(tiny, request.param, kv_cache_tokens=128, **options)
    pair.way = request.param
    return pair


@pytest.mark.parametrize("length", [1, 16, 50])
def test_the_kv_arrives_in_pieces(pair, length, monkeypatch):
    monkeypatch.setattr(checksums, "PIECE_BYTES", 5000)
    asked, ask = [], reader.Reader._ask
    monkeypatch.setattr(reader.Reader, "_ask", lambda self, numbers: asked.append(numbers) or ask(self, numbers))
    before = pair.decode.scheduler.num_computed_tokens
    arrival = pair.finish(pair.offer(record(ids(length), 12)))
    assert (arrival.num_tokens, arrival.error, pair.decode.scheduler.num_computed_tokens - before) == (length, None, 11)
    assert bool(asked) == (pair.way != "mapped")


@pytest.mark.parametrize("where", ["in the source", "on the way"])
def test_one_wrong_bit_has_the_prompt_computed_again(pair, where, monkeypatch):
    handed, read = pair.offer(record(ids(40, where))), reader.Reader.read

    @torch.inference_mode()
    def flip(words):
        words[-1, 3] ^= 1 << 30

    def read_wrongly(self, numbers):
        flip((found := read(self, numbers))[0])
        return found

    if where == "on the way":
        monkeypatch.setattr(reader.Reader, "read", read_wrongly)
    else:
        flip(pair.prefill.store.as_pages()[pages_of(handed)[1]])
    [outcome] = pair.decode.run([handed])
    assert outcome.progress[0].arrival.error == "the copy did not match its checksums"
    pair.prefill.scheduler.abort(handed.id)
    [alone] = pair.prefill.run([replace(handed, output=[], offer=None, salt=b"not the damaged blocks")])
    assert handed.output + outcome.tokens == alone.tokens


def test_blocks_that_were_reused_and_offered_for_another_sequence_are_not_taken(pair):
    late = pair.offer(record(ids(100, "late")))
    pair.prefill.scheduler.abort(late.id)  # as when its lease has run out
    other = pair.offer(record(ids(120, "other"), 4))
    assert set(pages_of(late)) <= set(pages_of(other))
    assert pair.finish(other).error is None
    assert pair.finish(late).error == "the copy did not match its checksums"


def test_a_late_write_for_an_aborted_sequence_is_dropped(pair, monkeypatch):
    reading, release, read = threading.Event(), threading.Event(), reader.Reader.read

    def read_slowly(self, numbers):
        found = read(self, numbers)
        reading.set()
        release.wait(30)
        return found

    monkeypatch.setattr(reader.Reader, "read", read_slowly)
    aborted, scheduler = pair.offer(record(ids(100, "aborted"))), pair.decode.scheduler
    scheduler.submit(aborted)
    pair.advance(pair.decode, lambda _: reading.is_set())
    scheduler.abort(aborted.id)
    pair.prefill.scheduler.abort(aborted.id)
    assert scheduler.cache.pool.num_held == 0

    scheduler.submit(successor := record(ids(100, "successor"), 20))
    progress = pair.advance(pair.decode, lambda found: found)
    release.set()
    wait_until(lambda: scheduler.connector._outcomes.socket.poll(0))
    progress += pair.advance(pair.decode, lambda _: not pair.decode.engine.busy)
    assert [each.token for each in progress] == pair.prefill.run([successor])[0].tokens


def test_a_lost_outcome_ends_at_the_deadline(pair, monkeypatch):
    connector = pair.decode.scheduler.connector
    monkeypatch.setattr(connector, "_pull_timeout", 0.2)
    monkeypatch.setattr(connector, "note_outcome", lose_successes(connector.note_outcome))
    assert pair.finish(pair.offer(record(ids(40, "lost")))).error == "the copy did not arrive in 0.2 s"


def lose_successes(note):
    return lambda pull_id, error: error and note(pull_id, error)


@pytest.mark.parametrize("fault", ["gone", "silent", "another secret", "no such block"])
def test_a_source_that_gives_nothing_costs_only_time(pair, fault, monkeypatch):
    monkeypatch.setattr(wire, "SILENCE", 1)
    handed = pair.offer(record(ids(40, fault)))
    offer, source, [sender] = handed.offer, handed.offer.source, handed.offer.source.ranks
    sender = replace(sender, node=fault)  # so that there is no reader for it yet
    with socket.create_server((sockets.LOOPBACK, 0)) as listener:
        if fault in ("gone", "silent"):
            sender = replace(sender, address=listener.getsockname())
        if fault == "gone":
            listener.close()
        secret = sockets.new_secret() if fault == "another secret" else source.secret
        blocks = [[(10**6,)] * 3] if fault == "no such block" else offer.blocks
        offer = replace(offer, blocks=blocks, source=replace(source, ranks=(sender,), secret=secret))
        error = pair.finish(replace(handed, offer=offer)).error
    causes = {"gone": "Connection refused", "silent": "it was silent for 1 s"}
    assert error == f"cannot read from the prefill engine: {causes.get(fault, 'it closed the connection')}"


def test_a_stranger_gets_a_random_number_and_holds_up_nobody(pair):
    handed = pair.offer(record(ids(40, "stranger")))
    [sender] = handed.offer.source.ranks
    with socket.create_connection(sender.address, 5) as idle, socket.create_connection(sender.address, 5) as asking:
        nonce = wire.Channel(asking).receive(32)
        asking.sendall(nonce + nonce)
        assert (asking.recv(1), wire.Channel(idle).receive(32) != nonce) == (b"", True)
        new_to_it = replace(handed.offer.source, ranks=(replace(sender, node="beside strangers"),))
        assert pair.finish(replace(handed, offer=replace(handed.offer, source=new_to_it))).error is None


def test_a_sender_that_had_no_thread_for_one_reader_serves_the_next(pair, monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    handed = pair.offer(record(ids(40, "no thread")))
    [sender] = handed.offer.source.ranks
    with monkeypatch.context() as shortage:
        shortage.setattr(threading.Thread, "start", refuse)
        with socket.create_connection(sender.address, 5) as turned_away:
            assert turned_away.recv(1) == b""
    new_to_it = replace(handed.offer.source, ranks=(replace(sender, node="after the shortage"),))
    assert pair.finish(replace(handed, offer=replace(handed.offer, source=new_to_it))).error is None


def test_a_sender_without_the_secret_is_not_believed():
    with (
        socket.create_server((sockets.LOOPBACK, 0)) as listener,
        socket.create_connection(listener.getsockname()) as ours,
        listener.accept()[0] as theirs,
    ):
        theirs.sendall(bytes(64))
        with pytest.raises(ConnectionError, match="another secret"):
            wire.greet(ours, sockets.new_secret(), as_sender=False)


@contextlib.contextmanager
def through_a_relay(handed, change=lambda position, byte: byte):
    """Yields the record with a relay as its source, and the bytes that the relay has carried to the decode engine."""
    [sender], carried = handed.offer.source.ranks, bytearray()

    def forward(source, target, seen, change):
        with contextlib.suppress(OSError):
            while data := source.recv(2**16):
                start = len(seen)
                seen += data
                target.sendall(bytes(change(start + index, byte) for index, byte in enumerate(data)))

    def relay():
        near = opened.enter_context(listener.accept()[0])
        far = opened.enter_context(socket.create_connection(sender.address))
        threading.Thread(target=forward, args=(near, far, bytearray(), lambda _, byte: byte), daemon=True).start()
        forward(far, near, carried, change)

    with contextlib.ExitStack() as opened:
        listener = opened.enter_context(socket.create_server((sockets.LOOPBACK, 0)))
        threading.Thread(target=relay, daemon=True).start()
        source = replace(handed.offer.source, ranks=(replace(sender, address=listener.getsockname()),))
        yield replace(handed, offer=replace(handed.offer, source=source)), carried


@pytest.mark.parametrize(("way", "readable"), [("tcp", True), ("between machines", False)])
def test_kv_can_be_read_on_the_wire_only_on_loopback(tiny, way, readable):
    pair = Pair(tiny, way, kv_cache_tokens=128)
    handed = pair.offer(record(ids(40)))
    first_key = pair.prefill.store.buffer[0, 0, pages_of(handed)[0], :16].numpy().tobytes()
    with through_a_relay(handed) as (relayed, carried):
        assert pair.finish(relayed).error is None
    assert (len(carried) > 40 * len(first_key), first_key in carried) == (True, readable)


def test_a_change_between_machines_is_found_even_if_it_keeps_the_checksum(tiny):
    pair = Pair(tiny, "between machines", kv_cache_tokens=128)
    # The top bits of the first segment's first two words, after the greeting. Together, they leave the sum alone.
    top_bytes = 2 * wire.NONCE + 7, 2 * wire.NONCE + 15

    def flip(position, byte):
        return byte ^ 0x80 if position in top_bytes else byte

    with through_a_relay(pair.offer(record(ids(40))), flip) as (relayed, _):
        assert pair.finish(relayed).error == "cannot read from the prefill engine: its data was changed on the way"


def test_frames_are_taken_only_in_their_order_and_direction(monkeypatch):
    from relight.engine.kv_transfer import encryption

    monkeypatch.setattr(encryption, "FRAME_BYTES", 8)
    keys, message, size = wire.Keys(bytes(32), bytes([1] * 32)), b"the same" * 2 + b"end", 8 + encryption.TAG_BYTES
    one, other = socket.socketpair()
    with one, other:
        encryption.EncryptedChannel(one, keys).send(memoryview(message))
        sent = other.recv(1000)

        def receive(data, keys):
            one.sendall(data)
            try:
                return encryption.EncryptedChannel(other, keys).receive(len(message))
            except ConnectionError:
                other.recv(1000)  # the frames after the one that was refused
                return None

        peers_keys = wire.Keys(sending=keys.receiving, receiving=keys.sending)
        assert receive(sent, peers_keys) == message
        assert receive(sent[size : 2 * size] + sent[:size] + sent[2 * size :], peers_keys) is None
        assert receive(sent, keys) is None


@pytest.mark.parametrize("way", ["mapped", "tcp"])
def test_kv_of_another_type_with_the_same_size_is_not_taken(tiny, way):
    """With default settings, that is an A100 beside a T4."""
    pair = Pair(tiny, way, {"dtype": "float16"}, dtype="bfloat16", kv_cache_tokens=128)
    handed = pair.offer(record(ids(40), 12))
    [outcome] = pair.decode.run([handed])
    [alone] = pair.decode.run([replace(handed, offer=None, salt=b"computed here")])
    assert outcome.tokens == alone.tokens
    assert "is torch.bfloat16 and the decode engine's is torch.float16" in outcome.progress[0].arrival.error


@pytest.mark.parametrize("way", ["mapped", "tcp"])
def test_an_fp8_cache_is_handed_over_as_it_is(tiny, way):
    pair = Pair(tiny, way, kv_cache_dtype="fp8")
    assert pair.finish(pair.offer(record(ids(50)))).error is None


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("way", ["tcp", "between machines"])
def test_256_mib_over_tcp(tmp_path, way, mode):
    shape = {"num_hidden_layers": 32, "num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 256}
    pair, rates = Pair(save_llama(tmp_path, **shape), way, kv_cache_tokens=1024, **MODES[mode]), []
    for seed in range(5):
        pair.decode.scheduler.submit(handed := pair.offer(record(ids(512, seed), 2)))
        [progress] = pair.advance(pair.decode, lambda found: found)
        pair.prefill.scheduler.abort(handed.id)
        assert (progress.arrival.num_tokens, progress.arrival.error) == (512, None)
        rates.append(2**28 / (progress.arrival.ended - progress.started) / 1e9)
    print(f"MEASURED {mode}, {way}: {statistics.median(rates):.2f} GB/s")
