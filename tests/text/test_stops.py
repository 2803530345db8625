from hypothesis import given, settings
from hypothesis import strategies as st

from relight.text.formats.reasoning import THINK
from relight.text.stops import AnswerStart, StopFilter


@settings(derandomize=True, max_examples=1000)
@given(
    st.lists(st.text("abc", max_size=4)), st.lists(st.text("abc", min_size=1, max_size=5), max_size=3), st.booleans()
)
def test_text_is_cut_at_the_match_that_ends_first_however_it_is_split(pieces, stops, include_stop):
    whole = "".join(pieces)
    matches = [(whole.find(stop) + len(stop), whole.find(stop), stop) for stop in stops if stop in whole]
    end, start, stop = min(matches, default=(len(whole), len(whole), None))

    stop_filter, shown = StopFilter(stops, include_stop=include_stop), ""
    for piece in pieces:
        shown += "" if stop_filter.matched else stop_filter.push(piece)
    assert (shown + stop_filter.flush(), stop_filter.matched) == (whole[: end if include_stop else start], stop)


def test_only_what_may_start_a_stop_is_held_back():
    stop_filter = StopFilter(["five, six"], include_stop=False)
    assert [stop_filter.push(piece) for piece in ("four, ", "and fi", "ve", "r")] == ["four, ", "and ", "", "fiver"]


def test_a_stop_that_ends_before_the_filter_is_armed_is_text():
    stop_filter = StopFilter(["ab"], include_stop=False)
    assert (stop_filter.push("aba", armed=False), stop_filter.push("b"), stop_filter.matched) == ("ab", "", "ab")


@settings(derandomize=True, max_examples=300)
@given(st.lists(st.sampled_from(["<think>", "</think>", "<th", "</", "ink>", "th", "\n", "a"])), st.booleans())
def test_the_answer_starts_after_the_reasoning_however_it_is_split(pieces, has_begun):
    whole, start = "".join(pieces), AnswerStart(THINK.span_after("<think>" * has_begun))
    reasons = has_begun or whole.lstrip().startswith("<think>")
    parts = [*map(start.split, pieces), ("", start.flush())]
    assert "".join(before + answer for before, answer in parts) == whole
    assert "".join(answer for _, answer in parts) == (whole.partition("</think>")[2].lstrip() if reasons else whole)
