"""The events of a background response in the journal. A client is sent only what is read back from there.

They are written in groups, each in one transaction with the tokens that it shows. A group also says how the reply was
cut into the outputs that its writer got, so that a new writer can be brought to the very same state after a restart.
"""

import dataclasses
import json
from typing import Any

import msgspec

from relight.core.outputs import RequestOutput
from relight.front.journal.journal import Db
from relight.front.journal.objects import add_part, find_object, read_parts, update_object
from relight.server.durable import links
from relight.server.encoding import Json, encode
from relight.server.errors import describe
from relight.server.openai.responses import journal_store
from relight.server.openai.responses.memory_store import StoredResponse
from relight.server.openai.responses.reply_encoding import as_stored, load_reply
from relight.server.replies import NAMED_EVENTS

ROUTE = "/v1/responses"
Cut = tuple[int, int]  # the tokens and the characters of one output


class Events(msgspec.Struct, array_like=True):
    """A part of a response. Its number is the sequence number of its last event."""

    frames: list[bytes]  # each event as it is sent
    cuts: list[Cut] = []


def frame(event: Json) -> bytes:
    return b"".join(NAMED_EVENTS.frame([event]))


def error_event(error: Exception, sequence_number: int) -> Json:
    return describe(error, ROUTE)[1] | {"type": "error", "sequence_number": sequence_number}


def count_events(db: Db, object_id: int) -> int:
    [last] = db.execute("SELECT max(number) FROM parts WHERE object = ?", [object_id]).fetchone()
    return 0 if last is None else int(last) + 1


def announce(db: Db, object_id: int, reply: Json, *stages: str) -> None:
    """Add an event with the whole response for each of these stages."""
    first = count_events(db, object_id)
    numbered = enumerate(stages, first)
    frames = [frame({"type": f"response.{name}", "sequence_number": n, "response": reply}) for n, name in numbered]
    add_part(db, object_id, first + len(frames) - 1, Events(frames))


def append(db: Db, object_id: int, events: Events, finished: tuple[StoredResponse, list[str]] | None) -> None:
    """Add a writer's events, and with the last ones the stored response. One that has been cancelled gets none."""
    stored = find_object(db, journal_store.Row, object_id)
    if not stored or stored.is_finished:
        return
    add_part(db, object_id, count_events(db, object_id) + len(events.frames) - 1, events)
    if finished:
        journal_store.finish_response(db, stored, *finished)
    elif not stored.data.has_begun:
        head = encode(json.loads(stored.data.head) | {"status": "in_progress"})
        update_object(db, object_id, msgspec.structs.replace(stored.data, head=head, has_begun=True))


def end(db: Db, object_id: int, error: Json | None) -> None:
    """End an unfinished response as failed with this error's body, or without one as cancelled."""
    stored = find_object(db, journal_store.Row, object_id)
    if not stored or stored.is_finished:
        return
    response = journal_store.load(db, stored.data)
    if error:
        reply = load_reply(response) | {
            "status": "failed",
            "error": {"code": "server_error", "message": error["message"]},
        }
        announce(db, object_id, reply, "failed")
        number = count_events(db, object_id)  # The SDKs raise only on this event.
        add_part(db, object_id, number, Events([frame(error | {"type": "error", "sequence_number": number})]))
    else:
        reply = load_reply(response) | {"status": "cancelled"}
        announce(db, object_id, reply, "incomplete")  # The protocol has no event for a cancellation.
    journal_store.finish_response(db, stored, *as_stored(response.inputs, reply))


def read_after(db: Db, object_id: int, after: int) -> tuple[list[bytes], bool]:
    """Return some of the events whose sequence numbers are above `after`, and whether more will ever be written."""
    frames: list[bytes] = []
    for last, events in read_parts(db, Events, object_id, after).items():
        frames += events.frames[after - last :]
    row = db.execute("SELECT is_finished FROM objects WHERE id = ?", [object_id]).fetchone()
    return frames, bool(row) and not row[0]


def read_cuts(db: Db, object_id: int) -> list[Cut]:
    cuts, after = [], -1
    while page := read_parts(db, Events, object_id, after):
        cuts += [cut for events in page.values() for cut in events.cuts]
        after = max(page)
    return cuts


def read_reply(db: Db, object_id: int) -> Json | None:
    """Return a response as it stands. That of a complete one is its last event's, which alone has the logprobs."""
    stored = find_object(db, journal_store.Row, object_id)
    if not stored:
        return None
    reply: Json = json.loads(stored.data.head)
    if reply["status"] not in ("completed", "incomplete"):
        settings: Json = json.loads(links.read_link(db, stored.data.settings)[0])
        return reply | settings | {"output": []}
    [last], _ = read_after(db, object_id, count_events(db, object_id) - 2)
    return dict(json.loads(last.partition(b"data: ")[2])["response"])


class Recutter:
    """Cuts the outputs of a restored request as they were cut when their events were written."""

    def __init__(self, cuts: list[Cut]) -> None:
        self._cuts = cuts
        self._num_tokens = sum(num_tokens for num_tokens, _ in cuts)
        self._text = ""
        self._token_ids: list[int] = []
        self._logprobs: list[Any] = []

    def push(self, output: RequestOutput) -> list[RequestOutput]:
        """Return nothing until all tokens of the cuts have come. Then return an output for each cut, and the rest."""
        [sample] = output.outputs
        self._text += sample.text
        self._token_ids += sample.token_ids
        self._logprobs += sample.logprobs or ()
        if len(self._token_ids) < self._num_tokens and not output.finished:
            return []
        outputs: list[RequestOutput] = []
        first_token = first_char = 0
        for num_tokens, num_chars in *self._cuts, (len(self._token_ids), len(self._text)):
            tokens, text = slice(first_token, first_token + num_tokens), self._text[first_char : first_char + num_chars]
            piece = dataclasses.replace(
                sample, text=text, token_ids=self._token_ids[tokens], logprobs=self._logprobs[tokens]
            )
            if len(outputs) < len(self._cuts):
                piece.finish_reason = piece.stop_reason = None
            outputs.append(dataclasses.replace(output, outputs=[piece], finished=piece.finished()))
            first_token, first_char = first_token + num_tokens, first_char + num_chars
        return outputs
