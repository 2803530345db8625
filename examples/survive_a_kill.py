"""Kill the engine in the middle of a stream, which pauses and goes on."""

import asyncio
import os
import signal

from relight import AsyncLLM, RequestOutputKind, SamplingParams

PARAMS = SamplingParams(temperature=0.8, seed=1, max_tokens=100, ignore_eos=True, output_kind=RequestOutputKind.DELTA)


async def tell(llm: AsyncLLM, victim: int | None = None) -> str:
    story = ""
    async for output in llm.generate("Once upon a time", PARAMS):
        print(piece := output.outputs[0].text, end="", flush=True)
        story += piece
        if victim and len(story) > 40:
            os.kill(victim, signal.SIGKILL)
            victim = None
    print("\n")
    return story


with AsyncLLM("HuggingFaceTB/SmolLM2-135M-Instruct", standby=True) as llm:
    undisturbed = asyncio.run(tell(llm))
    [engine] = (each["pid"] for each in llm.status()["processes"] if each["role"] == "engine")
    disturbed = asyncio.run(tell(llm, victim=engine))
    print(f"restarts: {llm.status()['restarts']}, the same story: {disturbed == undisturbed}")
