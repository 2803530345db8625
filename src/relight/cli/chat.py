"""`relight chat`. Standard output gets the replies alone; reasoning and notices go to standard error."""

import argparse
import asyncio
import contextlib
import io
import os
import signal
import sys
from dataclasses import dataclass
from typing import Any, TextIO

from relight.cli.flags import Commands
from relight.core import checks
from relight.core.declared import check_options, option
from relight.core.errors import RelightError
from relight.core.flags import add_options, given_options

DIM = "\x1b[2m{}\x1b[0m"


@dataclass(frozen=True)
class ChatOptions:
    url: str = option("http://localhost:8000/v1", "The server's OpenAI-compatible API.")
    model_name: str | None = option(None, "The model to ask. Default: the first that the server lists.")
    api_key: str | None = option(None, "The server's key. Default: `OPENAI_API_KEY`.")
    system_prompt: str | None = option(None, "A system message to start the conversation with.")
    max_tokens: int | None = option(None, "Most tokens in a reply. Default: the server's.")
    temperature: float | None = option(None, "Sampling temperature; 0 is greedy. Default: the server's.")

    def __post_init__(self) -> None:
        check_options(self)


def register(commands: Commands) -> None:
    summary = "Chat with an OpenAI-compatible server. Ctrl-C stops a reply, and Ctrl-D leaves."
    parser = commands.add_parser("chat", help=summary, description=summary, usage="%(prog)s [options]")
    parser.add_argument("-q", "--quick", metavar="MESSAGE", help="Send this one message, print the reply and leave.")
    add_options(parser, "chat", ChatOptions)
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    for file in sys.stdin, sys.stdout:
        if isinstance(file, io.TextIOWrapper):
            file.reconfigure(errors="replace")
    chat = Chat(ChatOptions(**given_options(arguments, ChatOptions)))
    try:
        if arguments.quick is not None:
            chat.ask(checks.text("--quick", arguments.quick))
        elif sys.stdin.isatty():
            _converse(chat)
        else:
            for line in sys.stdin:
                if message := line.removeprefix("\ufeff").strip():
                    chat.ask(message)
    except BrokenPipeError:  # as after `| head`; Python would complain again when it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + signal.SIGPIPE)


def _converse(chat: "Chat") -> None:
    """At a terminal, neither Ctrl-C nor an error ends the conversation."""
    from relight.bench.client import printable

    with contextlib.suppress(ImportError):
        import readline  # noqa: F401 (gives `input` line editing and history)

    print(f"Chatting with {printable(chat.model)}. Ctrl-C stops a reply, and Ctrl-D leaves.", file=sys.stderr)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    while True:
        try:
            if message := _read_message():
                chat.ask(message)
        except KeyboardInterrupt:
            print(file=sys.stderr)
        except RelightError as error:
            print(f"relight: error: {error}", file=sys.stderr)
        except EOFError:
            print(file=sys.stderr)
            return


def _read_message() -> str:
    if sys.stdout.isatty():
        return input("> ").strip()
    print("> ", end="", file=sys.stderr, flush=True)  # `input` would write its prompt among the replies
    return input().strip()


class Chat:
    """A conversation. Its history has what the user saw of each reply, without the reasoning."""

    def __init__(self, options: ChatOptions) -> None:
        from relight.bench.api_key import ApiKey

        self._url = options.url.rstrip("/")
        self._api_key = ApiKey(self._url, options.api_key)
        self._history = [{"role": "system", "content": options.system_prompt}] if options.system_prompt else []
        sampling = {"max_tokens": options.max_tokens, "temperature": options.temperature}
        self._sampling = {name: value for name, value in sampling.items() if value is not None}
        self.model = options.model_name or self._api_key.call(lambda key: asyncio.run(self._first_model(key)))

    def ask(self, message: str) -> None:
        messages, printer = [*self._history, {"role": "user", "content": message}], Printer()
        body = {"model": self.model, "messages": messages} | self._sampling
        try:
            self._api_key.call(lambda key: asyncio.run(self._stream(body, printer, key)))
        finally:
            if printer.content:  # many templates refuse a question that has no answer
                self._history = [*messages, {"role": "assistant", "content": printer.content}]
            printer.end_line()

    async def _first_model(self, api_key: str | None) -> str:
        from relight.bench.client import connect, first_model

        async with connect(None, None, api_key) as session:
            return (await first_model(session, f"{self._url}/models")).id

    async def _stream(self, body: dict[str, Any], printer: "Printer", api_key: str | None) -> None:
        from relight.bench.client import chunks, connect

        async with (
            connect(None, None, api_key) as session,
            contextlib.aclosing(chunks(session, f"{self._url}/chat/completions", body)) as arriving,
        ):
            async for chunk in arriving:
                for choice in chunk.choices or ():
                    printer.aside(choice.reasoning)
                    printer.say(choice.content)
                    if choice.finish_reason == "length":
                        printer.end_line()
                        printer.aside("[cut off at the token limit]")


class Printer:
    """Shows one reply as it comes, and starts a new line between its content and anything else."""

    def __init__(self) -> None:
        self.content = ""
        self._open_line: TextIO | None = None

    def say(self, text: str) -> None:
        self.content += text
        self._write(sys.stdout, text, "{}")

    def aside(self, text: str) -> None:
        self._write(sys.stderr, text, DIM if sys.stderr.isatty() and not os.environ.get("NO_COLOR") else "{}")

    def end_line(self) -> None:
        if file := self._open_line:
            self._open_line = None
            print(file=file, flush=True)

    def _write(self, file: TextIO, text: str, style: str) -> None:
        from relight.bench.client import printable

        if text := printable(text.replace("\r", "")):
            if self._open_line is not file:
                self.end_line()
            self._open_line = None if text.endswith("\n") else file
            print(style.format(text), end="", file=file, flush=True)
