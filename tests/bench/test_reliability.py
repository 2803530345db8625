import asyncio
import dataclasses
import json

import psutil
import pytest

from relight.bench.chaos import resumptions, run_chaos
from relight.bench.local_server import LocalServer
from relight.bench.scenarios import ChaosOptions
from relight.bench.soak import SoakReport
from relight.cli import build_parser
from relight.cli.flags import server_flags
from relight.cli.serve import read_command
from tests.support import surface
from tests.support.checkpoints import SMOL
from tests.support.processes import RELIGHT, Server, run

OPENINGS = [
    "Once upon a time",
    "def add(a, b):",
    "one, two, three,",
    "雪🦊雪🦊",
    "Rain is",
    "Dear Sir,",
    "1.",
    "The sea",
]


@pytest.mark.slow
def test_smollm2_streams_through_20_faults_unchanged():
    bodies = [
        {"prompt": OPENINGS[number // 2], "max_tokens": 24, "temperature": number % 2, "seed": number, "logprobs": 0}
        | {"repetition_penalty": 1.15, "frequency_penalty": 0.3, "presence_penalty": 0.2, "stop": [". The", "\n\n"]}
        for number in range(16)
    ]
    flags = "--step-timeout=4", "--max-num-batched-tokens=48"
    with Server(SMOL, *flags, env={"OMP_NUM_THREADS": "1"}) as server:
        assert any(server.complete(**body)["choices"][0]["stop_reason"] in body["stop"] for body in bodies)
        options = ChaosOptions(faults=20, interval=1.5, wait_for_standby=False)
        report = asyncio.run(run_chaos(LocalServer(server.url, psutil.Process(server.process.pid)), bodies, options))
        assert server.idle()
    assert (report.errors, report.lost, report.changed) == ([], 0, 0)
    assert {fault.role for fault in report.faults} == {"engine", "standby", "keeper"}
    assert {fault.signal for fault in report.faults} == {"SIGKILL", "SIGSTOP", "SIGUSR2"}
    assert report.restarts >= sum(fault.role == "engine" for fault in report.faults)


def test_a_stream_resumes_with_a_chunk_of_the_new_engine_not_with_one_that_was_on_its_way():
    assert resumptions([[9, 10.25, 13, 13.5], [9.5, 12, 20, 40], [1, 2]], fault=10, recovered=11) == [3, 2]


def bench(kind, model, *flags, file):
    status, output, _ = run([*RELIGHT, "bench", kind, model, "--device=cpu", *flags, "--json", file])
    assert status == 0
    return output, json.loads(file.read_text())


@pytest.mark.parametrize("fault", ["assert", pytest.param("freeze", marks=pytest.mark.slow)])
def test_the_chaos_command(tiny, tmp_path, fault):
    flags = "--faults=1", f"--fault={fault}", "--target=engine", "--step-timeout=1", "--streams=4", "--interval=0.2"
    output, report = bench("chaos", tiny, *flags, file=tmp_path / "out.json")
    assert (report["lost"], report["changed"], report["restarts"]) == (0, 0, 1)
    assert report["recomputed_tokens"] == report["faults"][0]["recomputed_tokens"] <= 4 * 32
    assert f"computed again    {report['recomputed_tokens']} tokens" in output
    surface.check("File of bench chaos", surface.keys(report))
    [sent] = report["faults"]
    assert report["longest_pause"] > (fault == "freeze")
    assert (fault == "freeze") < sent["first_resumed"] <= sent["last_resumed"] <= report["longest_pause"] + 0.1
    assert f"longest pause     {report['longest_pause']:.2f} s" in output


def test_a_benchmarks_own_server_gets_every_kind_of_option():
    options = {
        "lora_modules": ["a=/adapters/a", "b=/adapters/b"],
        "allowed_media_domains": ["example.com"],
        "hf_overrides": {"rope_theta": 5.0},
        "enable_prefix_caching": False,
        "max_model_len": 64,
    }
    command = read_command(build_parser().parse_args(["serve", *server_flags(options), "--model=m"]))
    assert command.engine == options | {"log_level": "INFO"}


def test_the_keys_of_a_soak():
    surface.check("File of bench soak", ["version", *(field.name for field in dataclasses.fields(SoakReport))])


@pytest.mark.slow
def test_a_short_soak_holds_no_block_and_no_more_memory(tiny, tmp_path):
    _, report = bench("soak", tiny, "--requests=2000", "--no-standby", file=tmp_path / "out.json")
    assert (report["disconnected"], report["lost"], report["held_tokens"]) == (400, 0, 0)
    surface.check("File of bench soak", report)
    assert report["resident_bytes"].keys() == {"front", "engine"}
    for sizes in report["resident_bytes"].values():
        assert sizes[-1] - sizes[4] < 6 * 2**20
