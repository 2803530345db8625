"""`LLM.generate(..., journal=PATH)`: a call that was cut short goes on to the same outputs, and no other call does."""

import contextlib
import json
import re
import shutil
import sqlite3
import stat
import sys

import pytest

from relight import LLM, JournalError, SamplingParams, StructuredOutputsParams
from relight.front.checkpoint.weights import pin_weights
from relight.front.journal import calls
from relight.front.journal.journal import Journal
from relight.front.journal.schema import VERSION
from relight.text import chat
from tests.support.checkpoints import ids
from tests.support.durable import dying_after
from tests.support.processes import Program, run, wait_until

PROMPTS = [ids(6, seed) for seed in range(10)]
LONG = {"max_tokens": 30, "ignore_eos": True}


def content(outputs):
    """All of the outputs but their ids and times. On a CPU, the last digits of a logprob depend on the batch."""

    def ranked(positions):
        return [
            each and [(t, e.rank, pytest.approx(e.logprob, abs=1e-4)) for t, e in each.items()]
            for each in positions or ()
        ]

    def sample(each):
        total = pytest.approx(each.cumulative_logprob, abs=1e-3)
        return each.text, each.token_ids, each.finish_reason, each.stop_reason, total, ranked(each.logprobs)

    return [(o.prompt, o.prompt_token_ids, ranked(o.prompt_logprobs), list(map(sample, o.outputs))) for o in outputs]


def generate(llm, path, params, prompts=PROMPTS):
    """Return the outputs, and how many tokens were generated for them."""
    before = llm.stats()[0].counts["generation_tokens"]
    outputs = llm.generate(prompts, params, use_tqdm=False, journal=path)
    return content(outputs), llm.stats()[0].counts["generation_tokens"] - before


@pytest.mark.parametrize(
    "params",
    [
        LONG,
        {"max_tokens": 30, "n": 3, "logprobs": 2, "prompt_logprobs": 1, "repetition_penalty": 1.3},
        {"max_tokens": 30, "n": 2, "best_of": 4},
        {"max_tokens": 40, "n": 2, "stop": ["e", "t", "a"]},
        {"max_tokens": 8, "n": 2, "best_of": 3, "use_beam_search": True, "logprobs": 1, "temperature": 0},
        {"max_tokens": 30, "structured_outputs": StructuredOutputsParams(regex="[a-z]{10,20}")},
        {"max_tokens": 0, "prompt_logprobs": 2},
    ],
    ids=lambda params: "+".join(params),
)
def test_a_call_goes_on_to_the_same_outputs_although_it_has_no_seed(llm, tmp_path, params):
    params = SamplingParams(**params)
    with dying_after(0) as reports:
        generate(llm, tmp_path / "counted", params)
    with dying_after(next(reports) // 2):
        expected, num_tokens = generate(llm, path := tmp_path / "journal", params)
    resumed, num_again = generate(llm, path, params)
    assert resumed == expected
    assert 0 < num_again < num_tokens or not params.max_tokens

    computed = llm.status()["computed_tokens"]
    assert generate(llm, path, params) == (expected, 0)
    assert llm.status()["computed_tokens"] == computed


def test_only_the_tokens_that_were_not_saved_are_generated_again(llm, tmp_path):
    with dying_after(240):
        assert generate(llm, tmp_path / "journal", SamplingParams(**LONG))[1] == 300
    assert generate(llm, tmp_path / "journal", SamplingParams(**LONG))[1] == 60


def test_ctrl_c_keeps_every_token_that_had_come(llm, tmp_path, monkeypatch):
    def interrupt(bar):
        raise KeyboardInterrupt

    params = [SamplingParams(max_tokens=20 if index == 0 else 200, ignore_eos=True, seed=index) for index in range(10)]
    with monkeypatch.context() as patch:
        patch.setattr("relight.dropin.progress.ProgressBar.advance", interrupt)
        with pytest.raises(KeyboardInterrupt):
            generate(llm, tmp_path / "journal", params)
    wait_until(lambda: not llm.status()["running"])
    resumed, num_again = generate(llm, tmp_path / "journal", params)
    assert num_again <= 9 * 180
    assert resumed == generate(llm, None, params)[0]


def test_a_chat_keeps_its_prompt_if_its_template_writes_another_the_next_day(llm, tmp_path, monkeypatch):
    conversations = [[{"role": "user", "content": name}] for name in "ab"]
    with dying_after(20):
        expected = llm.chat(conversations, SamplingParams(**LONG), False, journal=tmp_path / "journal")
    apply = chat._apply
    monkeypatch.setattr(chat, "_apply", lambda *given, **settings: f"Tuesday {apply(*given, **settings)}")
    assert content(llm.chat(conversations, SamplingParams(**LONG), False, journal=tmp_path / "journal")) == content(
        expected
    )
    with pytest.raises(JournalError, match="other prompts: prompt 0 differs"):
        llm.chat(conversations[::-1], SamplingParams(**LONG), False, journal=tmp_path / "journal")


@pytest.fixture
def finished(llm, tmp_path):
    """A journal, which the test must leave as it is."""
    generate(llm, path := tmp_path / "journal", SamplingParams(temperature=0.8))
    before = path.read_bytes()
    yield path
    assert path.read_bytes() == before
    assert [each.name for each in tmp_path.glob("journal*")] == ["journal"]


@pytest.mark.parametrize(
    ("prompts", "params", "named"),
    [
        (PROMPTS[:9], {"temperature": 0.8}, "other prompts: it has 10, and this call has 9"),
        ([*PROMPTS[:9], [5]], {"temperature": 0.8}, "other prompts: prompt 9 differs"),
        (PROMPTS, {}, "other sampling parameters: for prompt 0, temperature was 0.8 and is 1.0"),
        (PROMPTS, {"temperature": 0.8, "n": 2}, "n was 1 and is 2"),
        (PROMPTS, {"temperature": 0.8, "stop": ["x" * 200]}, "stop differs"),
    ],
)
def test_another_call_is_refused_by_name(llm, finished, prompts, params, named):
    with pytest.raises(JournalError, match=named) as refusal:
        generate(llm, finished, SamplingParams(**params), prompts)
    assert str(finished) in str(refusal.value)


def test_other_settings_are_refused_by_name(llm, finished, monkeypatch):
    monkeypatch.setattr(llm, "identity", llm.identity.with_settings(dtype="bfloat16"))
    with pytest.raises(JournalError, match='other settings: dtype was "float32" and is "bfloat16"'):
        generate(llm, finished, SamplingParams(temperature=0.8))


def test_other_weights_are_refused_but_a_moved_folder_and_another_cache_are_not(tiny, finished, tmp_path):
    moved = shutil.copytree(tiny, tmp_path / "moved")
    with LLM(moved, device="cpu", kv_cache_tokens=1024, max_num_seqs=3, block_size=32) as other:
        assert generate(other, finished, SamplingParams(temperature=0.8))[1] == 0
        weights = moved / "model.safetensors"
        data = weights.read_bytes()
        weights.unlink()
        weights.write_bytes(data[:-4] + bytes(4))
        with contextlib.ExitStack() as files:
            other.spec = pin_weights(other.spec, other.options, files)
        del other.identity
        with pytest.raises(JournalError, match=r"another model, .*: .*moved' differs from it in its weights\. It"):
            generate(other, finished, SamplingParams(temperature=0.8))


def test_a_journal_is_private_and_takes_one_writer(llm, finished):
    assert stat.S_IMODE(finished.stat().st_mode) == 0o600
    with Journal(finished), pytest.raises(JournalError, match="is in use by another run"):
        generate(llm, finished, SamplingParams(temperature=0.8))


def later_release(path):
    with contextlib.closing(sqlite3.connect(path)) as db:
        db.execute(f"PRAGMA user_version = {VERSION + 1}")


def other_database(path):
    path.unlink()
    with contextlib.closing(sqlite3.connect(path)) as db:
        db.execute("CREATE TABLE notes (text)")


def one_changed_token(path):
    with contextlib.closing(sqlite3.connect(path)) as db:
        [data] = db.execute("SELECT data FROM trails WHERE number = 1").fetchone()
    path.write_bytes(path.read_bytes().replace(data, data[:20] + bytes([data[20] ^ 1]) + data[21:]))


@pytest.mark.parametrize(
    ("spoil", "named"),
    [
        (later_release, f"format version {VERSION + 1}"),
        (other_database, "another program's database"),
        (lambda path: path.write_text("my results\n" * 100), "some other kind of file"),
        (lambda path: path.write_bytes(path.read_bytes()[:20_000]), "is damaged"),
        (lambda path: path.write_bytes((data := path.read_bytes())[:-8192] + bytes(4096) + data[-4096:]), "is damaged"),
        (
            lambda path: path.write_bytes(path.read_bytes().replace(b"CREATE TABLE meta", b"CREATE \xffABLE meta")),
            "is damaged",
        ),
        (one_changed_token, "is damaged .*checksum"),
    ],
)
def test_a_file_that_is_no_sound_journal_is_named_and_left_as_it_is(llm, tmp_path, spoil, named):
    generate(llm, path := tmp_path / "journal", SamplingParams())
    spoil(path)
    before = path.read_bytes()
    with pytest.raises(JournalError, match=named):
        generate(llm, path, SamplingParams())
    assert path.read_bytes() == before


@pytest.mark.parametrize(("name", "named"), [("missing/journal", "No such file"), (".", "must be a regular file")])
def test_a_bad_path_is_named(llm, tmp_path, name, named):
    with pytest.raises(JournalError, match=named):
        generate(llm, tmp_path / name, SamplingParams())


def test_a_full_disk_ends_the_call_and_loses_nothing_that_was_written(llm, tmp_path, monkeypatch):
    def resume_and_fill(journal, *given):
        calls.resume_call(journal, *given)
        journal.read(lambda db: db.execute("PRAGMA max_page_count = 1").fetchall()).result()

    params = SamplingParams(**LONG, logprobs=20, seed=1)
    with monkeypatch.context() as patch:
        patch.setattr("relight.dropin.llm.resume_call", resume_and_fill)
        with pytest.raises(JournalError, match="its disk is full") as error:
            generate(llm, tmp_path / "journal", params)
    assert len(error.value.outputs) + len(error.value.unfinished) == len(PROMPTS)
    assert generate(llm, tmp_path / "journal", params)[0] == generate(llm, None, params)[0]


SCRIPT = """
import json, sys, threading, time
from relight import LLM, SamplingParams

llm = LLM(sys.argv[1], device="cpu")

def report():
    while True:
        print("generated", llm.stats()[0].counts["generation_tokens"], file=sys.stderr, flush=True)
        time.sleep(0.05)

threading.Thread(target=report, daemon=True).start()
params = SamplingParams(n=200, temperature=0.8, top_p=0.95, max_tokens=24, stop=["\\n", "the"])
outputs = llm.generate([f"def problem_{n}():" for n in range(164)], params, use_tqdm=False, journal=sys.argv[2])
texts = [[sample.text for sample in output.outputs] for output in outputs]
print(json.dumps([texts, llm.status()["computed_tokens"], llm.stats()[0].counts["generation_tokens"]]))
"""


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_a_script_of_32800_samples_that_is_killed_at_80_percent(tiny, tmp_path):
    def finish(journal):
        status, output, log = run([sys.executable, "-c", SCRIPT, tiny, journal], 600)
        assert status == 0, log
        return json.loads(output)

    expected, computed, generated = finish(tmp_path / "undisturbed")
    with Program([sys.executable, "-c", SCRIPT, tiny, tmp_path / "killed"]) as script:
        wait_until(lambda: int(["0", *re.findall(r"generated (\d+)\n", script.log)][-1]) >= 0.8 * generated, 600)
        script.process.kill()
    texts, computed_again, _ = finish(tmp_path / "killed")
    differing = sum(a != b for each in zip(texts, expected, strict=True) for a, b in zip(*each, strict=True))
    print(
        f"{differing} samples differ; computed {computed_again} of {computed} tokens: {computed_again / computed:.1%}"
    )
    assert differing == 0
    assert computed_again < 0.25 * computed
