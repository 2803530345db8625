"""A thinking budget forces the closer at a position that follows from the record alone."""

import pytest
from llguidance import LLMatcher
from msgspec.structs import replace

from relight.core.record import ThinkingBudget
from relight.engine.sampling import thinking_budgets
from relight.engine.sampling.reasoning import ReasoningTracker
from relight.text.tokenizer import Tokenizer
from tests.support.checkpoints import EOS, ids
from tests.support.engines import MODES, LocalEngine, record
from tests.support.samplings import FEW, blurred_copy, check_same, vocabulary_of

# Here a token is its bytes, so that a test reads as the reply does.
THINK = ThinkingBudget(
    max_tokens=2,
    opener=b"<think>",
    closer=b"</think>",
    call_bounds=(b"<call>", b"</call>"),
    closer_ids=(b"</", b"think", b">"),
)
HARMONY = ThinkingBudget(
    max_tokens=2, opener=b"<c>analysis<m>", closer=b"<end>", closer_ids=(b"<end>",), reopener_id=b"<c>"
)


@pytest.mark.parametrize(
    ("budget", "reply", "forced"),
    [
        (THINK, b"<think>|a", None),
        (THINK, b"<think>|a|b", b"</"),
        (THINK, b"\n |<th|ink|>\n|a|b", b"</"),
        (THINK, b"<think>|a|b|</", b"think"),
        (THINK, b"<think>|a|b.</think", b">"),
        (THINK, b"<think>|a|b</th", b"</"),
        (THINK, b"<think>|a|b|</|think|>", None),
        (THINK, b"<think>|.</thi|nk>\n|a|b", None),
        (THINK, b"<think></think>|a|b", None),
        (THINK, b"<think>|<call>|a|b", None),
        (THINK, b"<think>|<call>|a|b|</ca|ll>|c", b"</"),
        (THINK, b"<think>|<call>|a|</think>|b|</call>|c", None),
        (THINK, b"Write |<think>|a|b", None),
        (THINK, b"<think>|</think>|<think>|a|b", None),
        (THINK, b"<think>|a|\xe2\x82", None),
        (THINK, b"<think>|a|\xe2\x82|\xac", b"</"),
        (THINK, b"<think>|a|\xe2|\xe2|\xe2|\xe2", b"</"),
        (replace(THINK, has_begun=True), b"a|b", b"</"),
        (replace(THINK, max_tokens=0), b"<think", None),
        (replace(THINK, max_tokens=0), b"<think>", b"</"),
        (HARMONY, b"<c>|final|<m>|a|b", None),
        (HARMONY, b"<c>|analysis|<m>|a|b", b"<end>"),
        (HARMONY, b"<c>|analysis|<m>|a|b|<end>|assistant|<c>|final|<m>", None),
        (HARMONY, b"<c>|analysis|<m>|a|b|<end>|assistant|<c>|analysis|<m>", b"<end>"),
    ],
    ids=lambda value: ascii(value)[2:-1] if isinstance(value, bytes) else "",
)
def test_markers_count_in_whatever_tokens_they_come(budget, reply, forced):
    tracker = ReasoningTracker(budget, b"".join)
    assert tracker.forced_token(tracker.advance(tracker.start, reply.split(b"|"))) == forced


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return Tokenizer(tiny)


@pytest.fixture(scope="module")
def vocabulary(tiny):
    return vocabulary_of(tiny)


@pytest.fixture(scope="module")
def plain(tiny, vocabulary):
    return LocalEngine(tiny, vocabulary=vocabulary)


@pytest.fixture(scope="module")
def budget_of(tokenizer):
    def budget_of(max_tokens, closer="</t>", opener=None):
        closer_ids = tuple(tokenizer.encode(closer, add_special_tokens=False))
        markers = {"opener": (opener or "<t>").encode(), "closer": closer.encode(), "closer_ids": closer_ids}
        return ThinkingBudget(max_tokens=max_tokens, has_begun=opener is None, **markers)

    return budget_of


@pytest.fixture(scope="module")
def records(budget_of):
    """Budgets beside other rules. The last kind has markers that the model often writes by itself."""
    framed = LLMatcher.grammar_from_lark('start: thought /[0-9]{9}/\nthought[lazy]: /(?s:.*)/ "</t>"')
    few = {"allowed_ids": FEW, "temperature": 1.0}
    kinds = [
        *(few | {"thinking_budget": budget_of(size)} for size in (0, 1, 2, 13)),
        few | {"thinking_budget": budget_of(5), "bad_words": ((budget_of(5).closer_ids[1],),), "top_k": 3},
        {"thinking_budget": budget_of(7), "temperature": 0.9, "frequency_penalty": 0.5, "logprobs": 2},
        {"thinking_budget": budget_of(7), "temperature": 1.0, "grammar": framed, "stop_ids": frozenset([EOS])},
        few,
        *[{"allowed_ids": FEW[:3], "temperature": 9.0, "thinking_budget": budget_of(4, "def", opener="d")}] * 5,
    ]
    return lambda: [
        record(ids(30, index), 30, seed=index + 50 * turn, **kind)
        for index, kind in enumerate(kinds)
        for turn in range(2)
    ]


@pytest.fixture(scope="module")
def expected(plain, records):
    return plain.run(records())


def test_the_closer_comes_after_the_budget_and_all_before_it_is_unchanged(plain, budget_of, monkeypatch):
    monkeypatch.setattr(thinking_budgets, "MAX_UNREAD_TOKENS", 8)
    free, *limited = plain.run(
        [
            record(ids(9), 30, seed=1, allowed_ids=FEW, temperature=1.0, thinking_budget=budget)
            for budget in (None, budget_of(0), budget_of(1), budget_of(21))
        ]
    )
    closer = list(budget_of(0).closer_ids)
    for size, outcome in zip((0, 1, 21), limited, strict=True):
        assert outcome.tokens[: size + len(closer)] == free.tokens[:size] + closer
        assert set(outcome.tokens[size + len(closer) :]) <= set(FEW)


def test_a_grammar_goes_on_after_the_forced_closer(expected, tokenizer):
    for outcome in expected[12:14]:
        thought, _, answer = tokenizer.decode(outcome.tokens[:-1]).partition("</t>")
        assert (len(answer), answer.isdigit(), outcome.progress[-1].finish) == (9, True, "stop")
        assert thought
        assert "\ufffd" not in thought


def test_a_reply_is_limited_only_if_it_begins_with_the_opener(expected, tokenizer):
    replies = [tokenizer.decode(outcome.tokens) for outcome in expected[16:]]
    assert all("def" in reply[1:8] for reply in replies if reply.startswith("d"))
    assert {"def" in reply[1:8] for reply in replies} == {True, False}


def test_a_token_that_the_grammar_forbids_is_not_forced(plain, budget_of):
    digits = {"grammar": LLMatcher.grammar_from_regex("[0-9]{9}"), "stop_ids": frozenset([EOS]), "temperature": 1.0}
    free, limited = plain.run([record(ids(9), thinking_budget=budget, **digits) for budget in (None, budget_of(2))])
    assert limited.tokens == free.tokens


@pytest.mark.parametrize("mode", ["overlapped", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("drafter", [None, "ngram", pytest.param("model", marks=pytest.mark.slow)])
def test_overlap_preemption_and_drafts_change_nothing(tiny, tmp_path, vocabulary, records, expected, mode, drafter):
    options = MODES[mode] | {"kv_cache_tokens": 320}
    if drafter:
        model = blurred_copy(tiny, tmp_path) if drafter == "model" else drafter
        options |= {"speculative_model": str(model), "adaptive_drafting": False}
    engine = LocalEngine(tiny, vocabulary=vocabulary, **options)
    check_same(engine.run(records()), expected)
    assert engine.scheduler.load().preemptions
    assert bool(engine.scheduler.load().accepted_tokens) == bool(drafter)


def test_a_record_is_continued_alike_from_any_of_its_tokens(plain, records, expected):
    cases = [(index, cut) for index in (6, 12, *range(16, 26, 3)) for cut in range(1, 18)]
    originals = records()
    cut_short = [
        replace(originals[index], id=-1 - number, output=expected[index].tokens[:cut])
        for number, (index, cut) in enumerate(cases)
    ]
    for (index, cut), outcome in zip(cases, plain.run(cut_short), strict=True):
        assert outcome.tokens == expected[index].tokens[cut:]


def test_an_engine_that_cannot_read_the_tokenizer_fails_that_sequence_alone(tiny, budget_of):
    limited, free = LocalEngine(tiny).run([record(ids(9), thinking_budget=budget_of(3)), record(ids(9))])
    assert (limited.progress[-1].error, len(free.tokens)) == (thinking_budgets.UNREADABLE, 12)
