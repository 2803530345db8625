import json

from relight.bench.acceptance import read_counts
from tests.support.checkpoints import ids
from tests.support.metrics import scrape
from tests.support.processes import Server


def test_a_drafted_stream_is_the_plain_one_and_its_drafts_are_counted(tiny, server):
    def streamed(source, **more):
        body = {"max_tokens": 40, "temperature": 0, "ignore_eos": True, "logprobs": 1, "stream": True}
        choices = [chunk["choices"][0] for chunk in source.complete(ids(9, "drafts"), **body, **more)]
        lists = ([item for choice in choices for item in choice["logprobs"][key]] for key in ("tokens", "text_offset"))
        return "".join(choice["text"] for choice in choices), *lists, choices[-1]["finish_reason"]

    config = json.dumps({"model": str(tiny), "num_speculative_tokens": 3, "adaptive": False})
    with Server(tiny, "--speculative-config", config, "--no-standby", "--kv-cache-tokens=1K") as drafting:
        text, *_ = whole = streamed(server)
        assert streamed(drafting) == whole
        counts = drafting.status()["speculation"]
        assert counts == read_counts(drafting.http.get("/metrics").text)
        assert counts["draft_tokens"] >= counts["accepted_tokens"] > 2 * counts["drafts"] > 0
        by_position = [scrape(drafting)[f"spec_decode_num_accepted_tokens_per_pos_total:{n}"] for n in range(3)]
        assert (sum(by_position), by_position[0]) == (counts["accepted_tokens"], max(by_position))
        stopped = streamed(server, stop=text[20:23])
        assert (streamed(drafting, stop=text[20:23]), stopped[-1]) == (stopped, "stop")
        assert f"drafts of up to 3 tokens by {tiny}" in drafting.log
