"""Runs the lines of batches, straight from the journal, through the routes' own translations and writers.

Lines run in the order of their `priority`, and then beside those whose prompts start alike, so that they find that
start in the cache. Batches that run together take turns.
"""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any

from relight.core.errors import InvalidRequestError
from relight.core.outputs import RequestOutput
from relight.front.journal.journal import Db, Journal
from relight.front.journal.objects import Stored
from relight.server import generate
from relight.server.anthropic import messages
from relight.server.anthropic.body import MessagesBody
from relight.server.body import SamplingBody
from relight.server.durable import owned
from relight.server.durable.entries import Entry, take_entries
from relight.server.durable.runner import Place, Runner, Window
from relight.server.durable.tasks import TROUBLES
from relight.server.once_log import quoted
from relight.server.openai import chat, completions
from relight.server.openai.batches import lines, table
from relight.server.openai.batches.table import Batch
from relight.server.openai.batches.usage import Usage
from relight.server.openai.chat_body import ChatBody
from relight.server.openai.completions_body import CompletionBody
from relight.server.openai.responses import translation as responses
from relight.server.openai.responses.body import ResponsesBody
from relight.server.openai.responses.tiered_store import TieredStore
from relight.server.pooling import classify, embeddings, scores
from relight.server.pooling.body import PoolingBody
from relight.server.pooling.classify import ClassifyBody
from relight.server.pooling.embeddings import EmbeddingsBody
from relight.server.pooling.scores import RerankBody, ScoreBody
from relight.server.replies import Writer
from relight.server.served import Job, ServedModel, Translation

RESPONSES = "/v1/responses"
# The body and the translation of each route that a line may name.
ROUTES: dict[str, tuple[type[SamplingBody | PoolingBody], Callable[..., Translation]]] = {
    "/v1/chat/completions": (ChatBody, chat.translate),
    "/v1/completions": (CompletionBody, completions.translate),
    RESPONSES: (ResponsesBody, responses.translate),
    "/v1/messages": (MessagesBody, messages.translate),
    "/generate": (generate.GenerateBody, generate.translate),
    "/v1/embeddings": (EmbeddingsBody, embeddings.translate),
    "/classify": (ClassifyBody, classify.translate),
    **dict.fromkeys(("/score", "/v1/score"), (ScoreBody, scores.translate)),
    **dict.fromkeys(("/rerank", "/v1/rerank", "/v2/rerank"), (RerankBody, scores.translate)),
}


def check_route(name: str, route: str) -> None:
    if route not in ROUTES:
        raise InvalidRequestError(f"{name} must be one of {', '.join(ROUTES)}, got {quoted(route)}", name)


class BatchRun:
    """One batch, for as long as this process works on it. Batches that share a window take its places in turns."""

    def __init__(
        self, journal: Journal, stored: Stored[Batch], served: ServedModel, store: TieredStore, share: int | None
    ) -> None:
        """`share` is the most bytes that the batch's owner may store. Past it, no more lines are started."""
        self._journal = journal
        self._stored = stored
        self._served = served
        self._store = store
        self._share = share

    async def run(self, runner: Runner, window: Window, on_result: Callable[[], object]) -> None:
        """Run every line that has no result. Raise if the journal or the engines cannot go on for now."""
        try:
            async with asyncio.TaskGroup() as tasks:
                after = b""
                while page := await asyncio.wrap_future(self._journal.write(self._take_page, after)):
                    after = page[-1].rank
                    for entry in page:
                        place = await window.enter()
                        task = tasks.create_task(self._run_line(runner, window, entry, place, on_result))
                        task.add_done_callback(partial(_leave, place))  # also if it is cancelled before it starts
        except ExceptionGroup as group:
            raise group.exceptions[0] from None

    def _take_page(self, db: Db, after: bytes) -> list[Entry]:
        page = take_entries(db, self._journal.trails, self._stored.id, after)
        if page and self._share is not None:
            owned.make_room(db, self._stored.owner, self._share)
        return page

    async def _run_line(
        self, runner: Runner, window: Window, entry: Entry, place: Place, on_result: Callable[[], object]
    ) -> None:
        journal, read = self._journal, partial(self._read_job, entry.request)
        usage: Usage | None
        running = runner.run(journal, self._served, entry, place, read, self._stored.data.seed)
        try:
            async with running as (stream, writer):
                outputs = {index: output async for index, output in stream}
            async with window.wording:
                result, usage = await asyncio.to_thread(_make_result, entry, writer, outputs)
        except TROUBLES:
            raise
        except Exception as error:
            result, usage = lines.failure(entry.custom_id, entry.number, error), None
        place.note_started(1)  # if it was refused, so that the next line need not wait for this write
        writing = journal.write(table.add_result, self._stored.id, entry.id, entry.number, result, usage)
        await asyncio.wrap_future(writing)
        on_result()

    def _read_job(self, text: bytes) -> Job:
        line, endpoint = lines.parse_line(text, self._served.options.max_body_bytes), self._stored.data.endpoint
        if endpoint not in (None, line.url):
            raise InvalidRequestError(f"url must be the batch's endpoint, {endpoint}, got {quoted(line.url)}", "url")
        check_route("url", line.url)
        body_type, translate = ROUTES[line.url]
        if line.url == RESPONSES:
            # A line is stored only if it says so, lest a batch push its owner's conversations out of the store.
            line.body["store"] = line.body.get("store") or False
            translate = partial(translate, store=self._store)
        body = body_type.model_validate(line.body)
        for name in "stream", "background":
            if getattr(body, name, False):
                raise InvalidRequestError(f"{name} must be false in a batch, whose replies go to a file", name)
        return Job(body, partial(translate, body, self._served))


def _leave(place: Place, _: Any) -> None:
    place.leave()


def _make_result(entry: Entry, writer: Writer, outputs: dict[int, RequestOutput]) -> tuple[bytes, Usage]:
    in_order = [outputs[index] for index in sorted(outputs)]
    reply = writer.whole(in_order)
    return lines.success(entry.custom_id, reply), Usage.of_line(in_order, reply)
