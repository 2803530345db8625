"""The search for shared prefixes, on made-up block tables."""

import itertools

import numpy as np
import pytest

from relight.engine.runner import prefix_finder
from relight.engine.runner.prefix_finder import PrefixFinder
from relight.engine.step import Chunk
from relight.ops.layout import SharedPrefix
from tests.support.paging import list_members

BLOCK = 64


class Batch:
    """Each sequence is a list of its full blocks. Every table has its own page for each."""

    def __init__(self, sequences, min_saved=1024, num_tables=2, max_lead=0):
        self.blocks = np.zeros((num_tables, len(sequences), 400), np.int32)
        self.finder = PrefixFinder(self.blocks, list(range(num_tables)), BLOCK, min_saved, max_lead)
        self.placements = itertools.count(1)
        self.chunks = [self.place(row, blocks) for row, blocks in enumerate(sequences)]

    def place(self, row, blocks):
        for number, table in enumerate(self.blocks):
            table[row, : len(blocks)] = np.array(blocks, int) * len(self.blocks) + number
        start = len(blocks) * BLOCK + 5
        return Chunk(row, next(self.placements), row, start, start + 1, [0], True)

    def find(self):
        return self.finder.find(self.chunks)


def run(start, count):
    return list(range(start, start + count))


def outline(prefixes):
    return sorted((each.length // BLOCK, sorted(each.sequences), outline(each.children)) for each in prefixes)


def test_nested_prefixes_are_found_in_any_order():
    system, document = run(1, 20), run(100, 30)
    batch = Batch(
        [system + document, run(500, 40), [*system, 50], run(900, 60), [*system, *document, 51], run(500, 17)]
    )
    assert outline(batch.find()) == [(17, [1, 5], []), (20, [2], [(50, [0, 4], [])])]


def test_a_prefix_that_saves_little_joins_its_parent_or_is_left_out():
    system = run(1, 20)
    batch = Batch([[*system, 50, 51], [*system, 50, 52], system, [70, 71], [70, 72]])
    assert batch.find() == [SharedPrefix(20 * BLOCK, [2, 0, 1], [])]


@pytest.mark.parametrize(("num_blocks", "is_found"), [(31, False), (32, True)])
def test_a_step_must_save_enough(num_blocks, is_found):
    assert bool(Batch([run(1, num_blocks)] * 3, min_saved=2 * 32 * BLOCK).find()) == is_found


def test_a_prefix_ends_where_any_table_differs():
    batch = Batch([run(1, 40)] * 2)
    batch.blocks[1, 0, 25] = 9999
    assert outline(batch.find()) == [(25, [0, 1], [])]


def test_what_an_earlier_sequence_left_in_a_row_is_not_shared():
    batch = Batch([run(1, 40)] * 2)
    assert outline(batch.find()) == [(40, [0, 1], [])]
    batch.chunks[1] = batch.place(1, run(1, 20))
    assert outline(batch.find()) == [(20, [0, 1], [])]
    batch.chunks[1] = batch.place(1, [])
    assert batch.find() is None


@pytest.mark.parametrize(("slack", "max_lead", "num_blocks"), [(5, 0, 40), (6, 0, 39), (3, 2, 40), (3, 3, 39)])
def test_a_prefix_ends_before_drafts_that_may_be_rejected(slack, max_lead, num_blocks):
    batch = Batch([run(1, 40)] * 2, max_lead=max_lead)
    batch.chunks[0].slack = slack
    assert outline(batch.find()) == [(num_blocks, [0, 1], [])]


def test_a_void_chunk_shares_nothing():
    batch = Batch([run(1, 40)] * 3)
    batch.chunks[0].placement = 0
    assert outline(batch.find()) == [(40, [1, 2], [])]


@pytest.mark.parametrize("seed", range(10))
def test_two_sequences_share_exactly_their_common_blocks_as_they_come_and_go(seed, monkeypatch):
    monkeypatch.setattr(prefix_finder, "MIN_SAVED_BY_PREFIX", 1)
    rng, sequences = np.random.default_rng(seed), [[1]] * 12
    batch = Batch(sequences, min_saved=1)

    def shared_length(prefixes, pair):
        found = [each for each in prefixes if set(pair) <= set(list_members(each))]
        return max(found[0].length, shared_length(found[0].children, pair)) if found else 0

    for _ in range(20):
        row, parent = rng.integers(12, size=2)
        sequences[row] = sequences[parent][: rng.integers(9)] + rng.integers(1, 2**20, rng.integers(4)).tolist()
        batch.chunks[row] = batch.place(row, sequences[row])
        prefixes = batch.find() or []
        for one, other in itertools.combinations(range(12), 2):
            same = itertools.takewhile(
                lambda pair: pair[0] == pair[1], zip(sequences[one], sequences[other], strict=False)
            )
            assert shared_length(prefixes, (one, other)) == len(list(same)) * BLOCK


def test_the_same_decodes_are_not_searched_again():
    batch = Batch([run(1, 40)] * 2)
    found = batch.find()
    batch.chunks[0].start += 1
    assert batch.find() is found


@pytest.mark.parametrize("num_common", [0, 2], ids=["nothing in common", "a chat template in common"])
def test_one_block_of_each_sequence_rules_out_a_step_that_shares_little(num_common, monkeypatch):
    monkeypatch.setattr(PrefixFinder, "_search", lambda *_: pytest.fail("whole block tables were compared"))
    batch = Batch([run(1, num_common) + run(100 * row, row % 20) for row in range(1, 257)], min_saved=2**15)
    assert batch.find() is None
