import json
import shutil
import sys
import time

import msgspec
import pytest

from relight.bench.profile.file import write_profile
from relight.cli import main
from relight.cli.subject import shape_folder
from relight.planner import inputs
from relight.planner.inputs import read_scenario
from relight.planner.options import PlanOptions
from relight.planner.search import run
from tests.support import processes, surface
from tests.support.planning import made_up_profile, profile_of, spec_of, true_seconds

LIMITS = ["--ttft-ms=2000", "--tpot-ms=160"]


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("shape", "extrapolated"), [("llama-8b", False), pytest.param("opt-6.7b", True, marks=pytest.mark.slow)]
)
def test_a_plan_has_progress_a_table_a_plot_and_a_command(shape, extrapolated, tmp_path, monkeypatch, capsys, caplog):
    monkeypatch.setattr(run, "SCREENING_EFFORT", 1)
    monkeypatch.setattr(run, "FINAL_EFFORT", 1)
    write_profile(made_up_profile(8), tmp_path / "slow.json")
    flags = ["--gpus=1", "--profile=slow.json", "--random-input-len=200", "--random-output-len=4", "--json=plan.json"]
    assert main(["plan", f"--shape={shape}", *LIMITS, *flags]) == 0
    output, [best, *_] = capsys.readouterr().out, json.loads((tmp_path / "plan.json").read_text())["layouts"]
    surface.check("File of plan", surface.keys(json.loads((tmp_path / "plan.json").read_text())))
    assert "finalists: 0 of" in caplog.text
    assert f"{best['goodput']:.2f}{'*' if extrapolated else ' '}" in output
    assert ("scaled from llama-8b" in output) == best["extrapolated"] == extrapolated
    assert f"\n  {best['command']}\n" in output
    assert {each["overloaded"] for each in best["simulations"]} == {False, True}
    assert (tmp_path / "plan.png").read_bytes().startswith(b"\x89PNG")


def test_chats_behind_a_prefix_are_planned(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(run, "SCREENING_EFFORT", 1)
    monkeypatch.setattr(run, "FINAL_EFFORT", 1)
    write_profile(made_up_profile(8), tmp_path / "slow.json")
    lengths = ["--random-prefix-len=256", "--random-input-len=200", "--random-output-len=4"]
    chats = ["--random-turns=3", "--think-time=1"]
    assert main(["plan", "--shape=llama-8b", "--gpus=2", "--profile=slow.json", *LIMITS, *lengths, *chats]) == 0
    assert "660 tokens in and 4 out on average, in chats of 3 turns" in capsys.readouterr().out


def test_a_model_takes_the_shipped_profile_of_its_own_if_there_is_one(tmp_path, monkeypatch):
    monkeypatch.setattr(inputs, "SHIPPED", tmp_path)
    (tmp_path / "h100").mkdir()
    write_profile(made_up_profile(), tmp_path / "h100.json")
    write_profile(own := profile_of(spec_of("llama-1b"), 1_235_814_400, true_seconds), tmp_path / "h100/small.json")
    for shape, expected in {"llama-1b": own, "opt-6.7b": made_up_profile()}.items():
        with shape_folder(shape) as folder:
            assert read_scenario(folder, PlanOptions(gpus=1, ttft_ms=1, tpot_ms=1), {}).profile == expected


def test_a_data_set_is_counted_with_the_models_tokenizer(tiny, tmp_path):
    lines = [{"prompt": "§" * 5, "output_tokens": 7}, {"prompt": "§" * 20, "output_tokens": 3}]
    (tmp_path / "set.jsonl").write_text("\n".join(map(json.dumps, lines)))
    given = {"dataset_name": "custom", "dataset_path": "set.jsonl", "custom_output_len": -1, "skip_chat_template": True}
    scenario = read_scenario(str(tiny), PlanOptions(gpus=1, ttft_ms=1, tpot_ms=1), given)
    assert set(scenario.workload.lengths) == {(11, 7), (41, 3)}  # two bytes each, after the first token


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--gpus=12 --nodes=5", "5 nodes cannot have 12 GPUs"),
        ("--gpus=0", "gpus must be an integer from 1"),
        ("--gpus=512", "at most 256"),
        ("--nodes=1", "a plan needs --gpus"),
        ("--gpus=8 --tpot-ms=0", "tpot_ms must be between"),
        ("--gpus=8 --ttft-ms=nan", "ttft_ms must be a finite number"),
        ("--gpus=8 --attainment=90", "a share from 0.5 to 0.99"),
        ("--gpus=8 --network-bandwidth=3", "--network-bandwidth has no effect on one node"),
        ("--gpus=1 --link-latency=3", "--link-latency has no effect on one GPU"),
        ("--gpus=8 --profile=a100", "there is no profile 'a100': Relight ships h100"),
        ("--gpus=8 --random-input-len=200k", "the model has 131072 positions"),
        ("--gpus=8 --sharegpt-output-len=9", "--sharegpt-output-len has no effect with --dataset-name random"),
        ("--gpus=8 --tokenizer=gpt2", "--tokenizer has no effect"),
        ("--gpus=8 --dataset-name=sharegpt --dataset-path=set.json", "has no tokenizer; give --tokenizer"),
        ("--gpus=8 --plot=plan.txt", "--plot must name a file that ends in"),
        ("--gpus=8 --model=other", "a model or --shape, not both"),
        ("--gpus=8 --tpot-ms=0.1", "raise --tpot-ms"),
    ],
)
def test_bad_input_is_refused_with_its_cause(flags, message, capsys):
    assert main(["plan", "--shape=llama-8b", *LIMITS, *flags.split()]) == 1
    assert message in capsys.readouterr().err


def test_a_quantized_model_needs_a_profile_of_its_own(tiny, tmp_path, capsys):
    quantized = {"quantization_config": {"quant_method": "gptq", "bits": 4, "group_size": 32}}
    (tmp_path / "config.json").write_text(json.dumps(json.loads((tiny / "config.json").read_text()) | quantized))
    assert main(["plan", str(tmp_path), "--gpus=1", *LIMITS]) == 1
    assert "the profile is of bfloat16, and this model's weights are gptq" in capsys.readouterr().err


def test_a_profile_of_one_kind_of_number_does_not_serve_another_of_the_same_method(tiny, tmp_path, capsys):
    profile = made_up_profile()
    engine = msgspec.structs.replace(profile.engine, types="bfloat16 (modelopt fp8 weights, fp8 activations)")
    write_profile(msgspec.structs.replace(profile, engine=engine), tmp_path / "fp8.json")
    shutil.copy(tiny / "config.json", tmp_path)
    for algorithm, error in ("NVFP4", "this model's weights are modelopt nvfp4"), ("FP8", "shorten the requests"):
        (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": {"quant_algo": algorithm}}))
        assert main(["plan", str(tmp_path), "--gpus=1", "--profile=fp8.json", *LIMITS]) == 1
        assert error in capsys.readouterr().err  # the second is of a later check


def test_without_its_extra_it_says_how_to_install_that(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "simpy", None)
    assert main(["plan", "--shape=llama-8b", "--gpus=1", *LIMITS]) == 1
    assert "needs simpy; install with: pip install 'relight[plan]'" in capsys.readouterr().err


@pytest.mark.slow
def test_a_search_over_32_gpus_takes_under_two_minutes():
    began, flags = time.monotonic(), ["--gpus=32", "--ttft-ms=250", "--tpot-ms=20", "--random-range-ratio=0.5"]
    assert main(["plan", "--shape=llama-8b", *flags]) == 0
    assert time.monotonic() - began < 120


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["terminate", "kill"])
def test_no_worker_outlives_the_command(ending):
    with processes.Program(
        [*processes.RELIGHT, "plan", "--shape=llama-8b", "--gpus=32", "--whole", *LIMITS]
    ) as program:
        processes.wait_until(lambda: program.log.count("simulations so far") > 1)
        assert len(program.survivors()) > 1
        getattr(program.process, ending)()
        processes.wait_until(lambda: not program.survivors(), timeout=5)
        assert "Traceback" not in program.log
