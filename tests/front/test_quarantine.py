import dataclasses

import pytest

from relight import LLM, SamplingParams
from relight.core.record import Record
from relight.front.dispatch.quarantine import Quarantine
from tests.support.checkpoints import ids
from tests.support.engines import record
from tests.support.faults import Hook


@dataclasses.dataclass(eq=False)
class Sample:
    tokens: list
    index: int = 0
    finish_reason: str | None = None
    record: Record = dataclasses.field(default_factory=lambda: record([1]))


def test_a_sample_that_advances_between_crashes_is_never_suspected():
    quarantine, sample = Quarantine(), Sample([])
    for _ in range(50):
        sample.tokens += [1] * 3
        assert (quarantine.note_crash([sample], False, 8), quarantine.suspect) == (None, None)


@pytest.mark.parametrize(("from_outside", "needed"), [(False, 4), (True, 12)])
def test_kills_from_outside_count_for_less_than_crashes(from_outside, needed):
    quarantine, sample = Quarantine(), Sample([1])
    verdicts = [quarantine.note_crash([sample], from_outside, 8) for _ in range(needed)]
    assert verdicts == [None] * (needed - 1) + [sample]


def test_suspects_run_in_turn_and_only_crashes_at_one_position_convict():
    quarantine, (ended, innocent, guilty) = Quarantine(), (samples := [Sample([1]) for _ in range(3)])
    for _ in range(2):
        quarantine.note_crash(samples, False, 8)
    ended.finish_reason = "abort"
    quarantine.clear_suspects()
    for gained in 0, 1, 1:
        innocent.tokens += [1] * gained
        assert (quarantine.suspect, quarantine.note_crash([innocent], False, 8)) == (innocent, None)
    innocent.tokens += [1] * 3
    quarantine.clear_suspects()
    assert [quarantine.note_crash([guilty], False, 8) for _ in range(2)] == [None, guilty]
    assert quarantine.suspect is None


def test_a_request_whose_drafts_crash_engines_finishes_without_them(tiny, llm, tmp_path, monkeypatch):
    (hook := Hook(tmp_path)).install(monkeypatch)
    hook.arm("os._exit(1)", when="serving and step.is_round")
    params = SamplingParams(temperature=0, max_tokens=30, ignore_eos=True)
    with LLM(tiny, device="cpu", kv_cache_tokens=256, speculative_model=tiny, adaptive_drafting=False) as drafted:
        [output], [expected] = (each.generate([ids(9)], params, use_tqdm=False) for each in (drafted, llm))
        assert output.outputs[0].token_ids == expected.outputs[0].token_ids
        assert (drafted.status()["restarts"], drafted.status()["quarantined"]) == (2, 0)
