import json
from types import SimpleNamespace

import pytest

from relight.bench.profile import grid, run
from relight.bench.profile.file import read_profile, write_profile
from relight.bench.profile.grid import probes
from relight.bench.workloads import SHAPES
from relight.cli import main
from relight.core.errors import RelightError
from relight.engine.scheduler.budget import EASE_IN_SECONDS
from relight.planner.timing.fit import fit_profile
from tests.support.planning import made_up_profile


@pytest.mark.slow
def test_a_profile_of_a_real_engine_has_every_probe_that_fits_and_can_be_fitted(tiny, tmp_path, monkeypatch):
    monkeypatch.setitem(run.SETTLING, "cpu", EASE_IN_SECONDS)  # until then, a new engine's steps are smaller
    sizes = ["--max-num-seqs=16", "--max-num-batched-tokens=512", "--kv-cache-tokens=8K", "--block-size=64"]
    flags = ["--device=cpu", "--no-standby", "--skip-tokenizer-init", *sizes, f"--output={tmp_path / 'tiny.json'}"]
    assert main(["bench", "profile", str(tiny), *flags]) == 0
    profile = read_profile(tmp_path / "tiny.json")
    assert (profile.model.num_layers, profile.engine.types, profile.engine.cache_tokens) == (2, "float32", 8192)
    assert profile.engine.options == {"block_size": 64, "max_num_seqs": 16, "standby": False}
    kinds = {(each.decodes, each.prompts, each.prompt_len, each.prompt_context) for each in profile.probes}
    assert {(1, 0, 0, 0), (16, 0, 0, 0), (1, 1, 496, 0), (1, 1, 256, 512), (0, 4, 128, 0)} <= kinds
    for probe in profile.probes:
        assert all(0 < each.before_last < each.seconds for each in probe.windows if each.steps > 1 and probe.prompts)
        if not probe.prompts:
            contexts = [window.context for window in probe.windows]
            assert [window.steps for window in probe.windows] == [run.DECODE_STEPS] * run.WINDOWS
            assert contexts[0] > 128
            assert contexts[-1] - contexts[0] == pytest.approx(run.DECODE_STEPS * (run.WINDOWS - 1), abs=1)
    assert fit_profile(profile).measured.tokens == 512


@pytest.mark.slow
def test_a_quick_profile_of_a_hybrid_model_has_steps_behind_a_prefix_and_ends_its_decodes(tmp_path, monkeypatch):
    monkeypatch.setattr(grid, "SHARED_LENS", [1024])
    sizes = {"hidden_size": 128, "num_hidden_layers": 2, "full_attention_interval": 2, "vocab_size": 512}
    sizes |= {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 16, "num_experts": 8}
    sizes |= {f"linear_{name}": 16 for name in ("key_head_dim", "value_head_dim")}
    sizes |= {"linear_num_key_heads": 1, "linear_num_value_heads": 1}
    (tmp_path / "config.json").write_text(json.dumps(SHAPES["qwen3.6-35b-a3b"] | sizes))
    flags = ["--device=cpu", "--no-standby", "--skip-tokenizer-init", "--load-format=dummy", "--max-num-seqs=9"]
    assert main(["bench", "profile", str(tmp_path), *flags, "--quick", f"--output={tmp_path / 'hybrid.json'}"]) == 0
    profile = read_profile(tmp_path / "hybrid.json")
    shared = [probe for probe in profile.probes if probe.shared_len]
    assert [(probe.prompt_len, len(probe.windows)) for probe in shared] == [(0, 3), (120, 3), (248, 3)]
    assert fit_profile(profile).measured.shared == 7 * 1024


def test_probes_leave_room_for_recurrent_states_and_take_the_longest_prefix_that_fits():
    engine = SimpleNamespace(max_model_len=8192, cache_tokens=800_000, max_num_seqs=512, max_num_batched_tokens=8192)
    assert [max(probe.decodes for _, probe in probes(engine, state)) for state in (0, 3000)] == [512, 96]
    assert {probe.shared_len for _, probe in probes(engine)} == {0, 4096}


def test_no_probe_exceeds_a_small_engine():
    engine = SimpleNamespace(max_model_len=2048, cache_tokens=40_000, max_num_seqs=64, max_num_batched_tokens=1024)
    listed = probes(engine)
    assert max(probe.decodes for _, probe in listed) == 64
    assert max(probe.decodes for context, probe in listed if context == 1024) == 16
    assert max(probe.decodes + probe.prompts * probe.prompt_len for _, probe in listed) == 1024
    assert max(max(context, probe.prompt_context + probe.prompt_len) for context, probe in listed) < 2048


def test_a_profile_survives_its_file(tmp_path):
    write_profile(made_up_profile(), tmp_path / "profile.json")
    assert read_profile(tmp_path / "profile.json") == made_up_profile()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda saved: saved | {"version": 2, "probes": None}, "of version 2, and this Relight reads version 1"),
        (lambda saved: {"results": []}, "missing required field `version`"),
        (lambda saved: saved | {"probes": [{"decodes": 1, "windows": [[1, 1, -1]]}]}, r"probes\[0\].windows\[0\]"),
        (lambda saved: saved | {"engine": saved["engine"] | {"block_size": 0}}, "engine.block_size"),
        (lambda saved: [], "is not a profile"),
    ],
)
def test_a_file_of_another_version_or_form_is_refused_with_the_cause(spoil, message, tmp_path):
    write_profile(made_up_profile(), file := tmp_path / "profile.json")
    file.write_text(json.dumps(spoil(json.loads(file.read_text()))))
    with pytest.raises(RelightError, match=message):
        read_profile(file)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("-tp=2", "of one rank"),
        ("--prefill-instances=1", "of one rank"),
        ("--speculative-model=ngram", "does not simulate drafts"),
        ("--num-speculative-tokens=2", "does not simulate drafts"),
        ("--no-enable-prefix-caching", "prefix cache"),
        ("--output=/no/such/folder/profile.json", "cannot write"),
    ],
)
def test_what_cannot_be_profiled_is_refused_before_the_start(flag, message, tmp_path, capsys):
    assert main(["bench", "profile", "--shape=llama-8b", f"--output={tmp_path / 'profile.json'}", flag]) == 1
    assert message in capsys.readouterr().err
