import asyncio
import contextlib

import pytest

from relight import AsyncLLM, InvalidRequestError, RequestOutputKind, SamplingParams
from tests.support.checkpoints import ids

LONG = SamplingParams(max_tokens=1000, ignore_eos=True)


@pytest.fixture(scope="module")
def engine(tiny):
    with AsyncLLM(tiny, device="cpu", max_num_seqs=2) as shared:
        yield shared


async def collect(engine, params, **settings):
    return [output async for output in engine.generate("The sky", params, **settings)]


def test_the_three_kinds_of_output_agree(engine):
    cumulative, delta, [final] = (
        asyncio.run(collect(engine, SamplingParams(seed=3, max_tokens=200, ignore_eos=True, output_kind=kind)))
        for kind in RequestOutputKind
    )
    whole = final.outputs[0]
    assert all(whole.text.startswith(output.outputs[0].text) for output in cumulative)
    assert cumulative[-1].outputs[0].token_ids == whole.token_ids
    assert "".join(output.outputs[0].text for output in delta) == whole.text
    assert [output.finished for output in delta] == [False] * (len(delta) - 1) + [True]
    assert len(delta) > 1


def test_abort_ends_the_stream_and_frees_its_id(engine):
    async def main():
        async for output in engine.generate("a", LONG, "mine"):
            if not output.finished:
                with pytest.raises(InvalidRequestError, match="in use"):
                    await collect(engine, LONG, request_id="mine")
                await engine.abort("mine")
        assert output.outputs[0].finish_reason == "abort"
        assert (await collect(engine, SamplingParams(), request_id="mine"))[-1].finished

    asyncio.run(main())


def test_leaving_a_stream_frees_its_blocks(engine):
    async def main():
        async with contextlib.aclosing(engine.generate("a", LONG)) as outputs:
            await anext(outputs)
            assert engine.status()["kv"]["held_tokens"] > 0

    asyncio.run(main())
    assert (engine.status()["running"], engine.status()["kv"]["held_tokens"]) == (0, 0)


def test_a_lower_priority_number_goes_first(engine):
    async def main():
        busy = await engine.submit([ids(4), ids(5)], LONG, priority=-9)
        with busy:
            params = SamplingParams(n=2, max_tokens=4, ignore_eos=True, output_kind=RequestOutputKind.FINAL_ONLY)
            streams = [await engine.submit([ids(6, priority)], params, priority=priority) for priority in (2, 0, 1)]
        times = []
        for stream in streams:
            with stream:
                times += [output.metrics.finished_time async for _, output in stream]
        assert times[1] < times[2] < times[0]

    asyncio.run(main())
