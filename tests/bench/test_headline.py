"""The scripts that compare two commits: one for speed, and one for bits."""

import json
import math
import sys
from pathlib import Path

import pytest

from benchmarks import headline, same_bits
from relight.cli import build_parser


def result(row, figure, device="H100"):
    shape, workload = row.split("/")
    unit = "seconds" if workload == "long" else "output tokens/s"
    return {"model": shape, "workload": workload, "device": device, "unit": unit, "figure": figure, "limit": 2 * figure}


def call(monkeypatch, script, *words):
    monkeypatch.setattr(sys, "argv", ["script", *map(str, words)])
    script.main()


@pytest.fixture
def measure(monkeypatch):
    def with_figure(figure, *words, device="H100"):
        def fake(shape, workloads, runs):
            return {f"{shape}/{name}": result(f"{shape}/{name}", figure, device) for name in workloads}

        monkeypatch.setattr(headline, "measure", fake)
        call(monkeypatch, headline, *words)

    return with_figure


def test_the_rows_are_measured_without_the_default_head(monkeypatch):
    def run(command, check):
        arguments = build_parser().parse_args(command[3:])
        Path(arguments.json).write_text(
            json.dumps({"results": [vars(arguments) | {"workload": "single"}]}, default=str)
        )

    monkeypatch.setattr(headline.subprocess, "run", run)
    assert headline.measure("qwen3.8-27b", ["single"], 1)["qwen3.8-27b/single"]["num_speculative_tokens"] == 0


def test_measured_rows_replace_their_entries_and_fill_the_pages_table(measure, monkeypatch, tmp_path):
    file, page = tmp_path / "rows.json", tmp_path / "page.md"
    page.write_text(headline.PAGE.read_text())
    monkeypatch.setattr(headline, "PAGE", page)
    with pytest.raises(SystemExit, match="has no rows"):
        call(monkeypatch, headline, "--json", file, "--write-table")
    measure(1000, "llama-1b", "--json", file, "--commit=old")
    measure(2000, "llama-8b", "llama-1b/batch", "--json", file, "--commit=new")
    assert [row for row, each in json.loads(file.read_text()).items() if each["commit"] == "old"] == ["llama-1b/single"]

    call(monkeypatch, headline, "--json", file, "--write-table")
    assert (
        "| `llama-1b` | `single` | 1,000 tokens/s | 675 | 2,000 |\n| `llama-1b` | `batch` | 2,000 " in page.read_text()
    )


@pytest.mark.parametrize(("row", "tolerated", "slower"), [("llama-8b/batch", 995, 985), ("llama-8b/long", 1005, 1015)])
def test_a_row_that_is_over_one_percent_slower_fails_the_comparison(measure, tmp_path, row, tolerated, slower):
    measure(1000, row, "--json", tmp_path / "before.json", "--commit=old")
    words = row, "--json", tmp_path / "after.json", "--commit=new", "--compare", tmp_path / "before.json"
    measure(tolerated, *words)
    with pytest.raises(SystemExit, match=f"slower: {row}"):
        measure(slower, *words)
    with pytest.raises(SystemExit, match="not measured on A100 before"):
        measure(1000, *words, device="A100")


def test_a_change_in_the_last_bit_of_one_logprob_is_found(tiny, monkeypatch, tmp_path):
    file = tmp_path / "before.json"
    call(monkeypatch, same_bits, "record", file, f"--model={tiny}", "--device=cpu", "--max-model-len=300")
    recorded = json.loads(file.read_text())
    entry = recorded["outputs"]["filtered: logprobs of sample 0"][-1][0]
    entry[1] = math.nextafter(entry[1], 0)
    file.write_text(json.dumps(recorded))
    with pytest.raises(SystemExit, match=r"threads?: filtered: logprobs of sample 0$"):
        call(monkeypatch, same_bits, "check", file)
