import json

import pytest
from aiohttp import web

from relight.bench import limit
from relight.bench.acceptance import acceptance, read_counts
from relight.bench.serve.options import ServeOptions
from relight.bench.serve.report import describe
from relight.bench.serve.run import measure
from relight.bench.workloads import SHAPES, WORKLOADS, Workload
from relight.cli import build_parser
from relight.core.errors import RelightError
from tests.bench.mock_server import MockServer, steady
from tests.support import surface

SMALL = {"skip_tokenizer_init": True, "random_input_len": 8, "random_output_len": 4, "num_prompts": 2}


def metrics(drafts, drafted, accepted):
    """As vLLM writes them, for two engines."""
    series = {"drafts_total": drafts, "draft_tokens_total": drafted, "accepted_tokens_total": accepted}
    series |= {"drafts_created": 1.7e9, "accepted_tokens_per_pos_total": accepted}
    return "".join(
        f'vllm:spec_decode_num_{name}{{engine="{engine}",model_name="a}} 1"}} {value:e}\n'
        for name, value in series.items()
        for engine in range(2)
    )


def test_a_servers_acceptance_is_that_of_the_run_alone():
    pages = iter([metrics(10, 10, 10), metrics(15, 30, 22)])
    with MockServer(steady(), metrics=lambda: web.Response(text=next(pages))) as mock:
        result = measure(port=mock.port, **SMALL)
    assert (result["spec_decode_acceptance_rate"], result["spec_decode_num_drafts"]) == (60, 10)
    surface.check("Keys of drafts", [key for key in result if key.startswith("spec_decode")])
    assert "60.0% of 40 drafted tokens, 3.40 output tokens a draft" in describe(result, ServeOptions())


@pytest.mark.parametrize(
    ("before", "after"),
    [
        (metrics(1, 4, 2), metrics(1, 4, 2)),
        (metrics(1, 9, 2), metrics(2, 8, 3)),
        (metrics(1, 4, 2), "<html>"),
        ("", metrics(1, 4, 2)),
        (metrics(1, 4, 2), metrics(2, 8, float("nan"))),
    ],
    ids=["no drafts", "restarted", "lost", "late", "nan"],
)
def test_counts_that_say_nothing_give_no_figures(before, after):
    assert acceptance(read_counts(before), read_counts(after)) == {}


def offline(*flags):
    arguments = build_parser().parse_args(["bench", "offline", *map(str, flags)])
    arguments.run(arguments)


def test_a_shape_drafts_for_a_shape_and_the_warm_up_is_not_counted(tiny, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(SHAPES, "tiny", json.loads((tiny / "config.json").read_text()))
    monkeypatch.setitem(WORKLOADS, "single", Workload(1, 8, 21))
    monkeypatch.setattr(limit, "find_ceilings", lambda _: limit.Ceilings(1e9, 1e12))
    drafting = ["--speculative-config", '{"model": "tiny", "adaptive": false}']
    with pytest.raises(RelightError, match="needs --shape or --load-format dummy"):
        offline(tiny, *drafting)
    offline("--shape=tiny", *drafting, "--runs=1", "--device=cpu", "--json", tmp_path / "out.json")
    [result] = json.loads((tmp_path / "out.json").read_text())["results"]
    assert 0 < result["spec_decode_num_drafts"] + result["spec_decode_accepted_tokens"] <= 21
    assert f"acceptance    {result['spec_decode_acceptance_rate']:.1f}% of" in capsys.readouterr().out
