"""`relight generate`."""

import argparse
import asyncio
import logging
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from relight.cli.flags import Commands
from relight.core.declared import option
from relight.core.flags import add_options, given_options
from relight.core.params import RequestOutputKind, SamplingParams
from relight.dropin.flags import add_engine_options, given_engine_options

if TYPE_CHECKING:
    from relight.dropin.async_llm import AsyncLLM
    from relight.front.inputs.prompts import Prompt


@dataclass(frozen=True)
class GenerateOptions:
    """Fields of `SamplingParams`. The engine's `--seed` seeds the sample."""

    max_tokens: int = option(256, "Most tokens to generate.")
    temperature: float | None = option(None, "Sampling temperature; 0 is greedy. Default: the model's.")
    top_p: float | None = option(
        None, "Sample from the likeliest tokens that make up this probability. Default: the model's."
    )
    top_k: int | None = option(None, "Sample from this many of the likeliest tokens. Default: the model's.")
    stop: list[str] | None = option(None, "End the text before any of these strings.")


def register(commands: Commands) -> None:
    summary = "Continue one prompt, and print the text as it comes."
    usage = "%(prog)s MODEL PROMPT [options]"
    parser = commands.add_parser("generate", help=summary, description=summary, usage=usage)
    parser.add_argument("model", metavar="MODEL", help="Hub id or folder of the model.")
    parser.add_argument("prompt", metavar="PROMPT", help="The text to continue.")
    parser.add_argument("--chat", action="store_true", help="Send the prompt as a user's message in a chat.")
    add_options(parser, "sampling", GenerateOptions)
    add_engine_options(parser)
    parser.set_defaults(run=run, default_log_level=logging.WARNING)


def run(arguments: argparse.Namespace) -> None:
    from relight.dropin.async_llm import AsyncLLM
    from relight.front.inputs.prompts import ChatPrompt
    from relight.text.chat import Conversation

    sampling: dict[str, Any] = {"max_tokens": GenerateOptions.max_tokens} | given_options(arguments, GenerateOptions)
    SamplingParams(**sampling)  # refuses a bad value before the model loads
    prompt = arguments.prompt
    if arguments.chat:
        prompt = ChatPrompt(conversation=Conversation([{"role": "user", "content": prompt}]))
    with AsyncLLM(arguments.model, **given_engine_options(arguments)) as llm:
        params = SamplingParams(**llm.generation_config.sampling | sampling, output_kind=RequestOutputKind.DELTA)
        asyncio.run(_print_reply(llm, prompt, params))


async def _print_reply(llm: "AsyncLLM", prompt: "Prompt", params: SamplingParams) -> None:
    async for output in llm.generate(prompt, params):
        print(output.outputs[0].text, end="\n" if output.finished else "", flush=True)
