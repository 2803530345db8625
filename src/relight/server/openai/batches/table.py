"""Batches in the journal. A line is an entry until it has a result, and then a part of the output or the error file."""

import time
from typing import Literal

import msgspec

from relight.front.journal.journal import Db
from relight.front.journal.objects import (
    Stored,
    add_entry,
    add_object,
    add_parts,
    find_object,
    finish_object,
    update_object,
)
from relight.server.durable import owned
from relight.server.durable.state import RETENTION
from relight.server.encoding import Json
from relight.server.once_log import quoted
from relight.server.openai.batches import lines
from relight.server.openai.batches.lines import PAGE_LINES, BadFileError, Line
from relight.server.openai.batches.usage import Usage
from relight.server.openai.files.table import File, begin_file, finish_file

BATCH = "batch"
Status = Literal["validating", "failed", "in_progress", "finalizing", "completed", "expired", "cancelling", "cancelled"]
STAGES = "in_progress", "finalizing", "completed", "failed", "expired", "cancelling", "cancelled"


class Results(msgspec.Struct):
    """A file that is filled while the batch runs, and can be seen once the batch has ended."""

    file: int
    num_lines: int = 0
    size: int = 0
    name: str | None = None

    def add(self, db: Db, results: dict[int, bytes]) -> None:
        """Write results, each under the number of its line. The batch has to be saved afterwards."""
        add_parts(db, self.file, results)
        self.num_lines += len(results)
        self.size += sum(map(len, results.values()))


class Batch(msgspec.Struct):
    seed: int
    output: Results
    errors: Results
    status: Status = "validating"
    times: dict[str, int] = {}  # when it was created, and when it reached each later status
    num_lines: int = 0
    problem: Json | None = None  # why it has failed
    usage: Usage | None = None  # None if the release that added the batch counted none
    # What its request gave. `relight run-batch` gives none of it: it takes any route, and has no deadline.
    endpoint: str | None = None
    deadline: int | None = None
    output_lifetime: int = RETENTION
    echoed: Json = {}

    def move_to(self, status: Status) -> None:
        self.status = status
        self.times[status] = int(time.time())


def add_batch(db: Db, owner: str, seed: int, *, one_file: bool = False) -> Stored[Batch]:
    """Add a batch with no lines yet. With `one_file`, its errors stand among its other results."""
    output = begin_file(db, owner, File("", "batch_output"))
    errors = output if one_file else begin_file(db, owner, File("", "batch_output"))
    batch = Batch(seed, Results(output), Results(errors), times={"created": int(time.time())}, usage=Usage())
    return load(db, add_object(db, owned.new_name(db, "batch_"), BATCH, owner, batch))


def load(db: Db, object_id: int) -> Stored[Batch]:
    stored = find_object(db, Batch, object_id)
    assert stored
    return stored


def set_input_file(db: Db, object_id: int, file: int) -> None:
    """Keep a file from being deleted until the batch has read it."""
    db.execute("INSERT INTO readers VALUES (?, ?)", [object_id, file])


def input_file(db: Db, object_id: int) -> int:
    [file] = db.execute("SELECT file FROM readers WHERE batch = ?", [object_id]).fetchone()
    return int(file)


def clear_lines(db: Db, object_id: int) -> None:
    """Drop the lines that an interrupted validation has added."""
    db.execute("DELETE FROM entries WHERE object = ?", [object_id])


def add_lines(db: Db, object_id: int, page: list[Line]) -> None:
    for line in page:
        query = "SELECT number FROM entries WHERE object = ? AND custom_id = ?"
        if earlier := db.execute(query, [object_id, line.custom_id]).fetchone():
            message = (
                f"line {line.number} repeats the custom_id {quoted(str(line.custom_id))} of line {earlier[0]}; each "
                "custom_id must be unique, since it matches a result to its request"
            )
            raise BadFileError("duplicate_custom_id", message, line.number)
        add_entry(db, object_id, line.number, line.text, line.custom_id, line.rank)


def begin(db: Db, object_id: int) -> None:
    """Note that all lines have been added."""
    batch = load(db, object_id).data
    [batch.num_lines] = db.execute("SELECT count(*) FROM entries WHERE object = ?", [object_id]).fetchone()
    if batch.status == "validating":
        batch.move_to("in_progress")
    update_object(db, object_id, batch)
    db.execute("DELETE FROM readers WHERE batch = ?", [object_id])


def add_result(db: Db, object_id: int, entry_id: int, number: int, result: bytes, usage: Usage | None) -> None:
    """Put a line's result in the place of its entry. A line that has failed has no `usage`.

    The two are one write, so each line has exactly one result, and is counted once.
    """
    if not db.execute("DELETE FROM entries WHERE id = ?", [entry_id]).rowcount:
        return
    batch = load(db, object_id).data
    (batch.output if usage else batch.errors).add(db, {number: result})
    if usage and batch.usage:
        batch.usage.add(usage)
    update_object(db, object_id, batch)


def close_lines(db: Db, object_id: int, ending: Status) -> bool:
    """Give some of the lines that have not finished an error, and say whether there were any."""
    batch = load(db, object_id).data
    if not batch.num_lines:  # It was cancelled before all of its lines were known.
        return False
    query = "SELECT id, number, custom_id FROM entries WHERE object = ? LIMIT ?"
    rows = db.execute(query, [object_id, PAGE_LINES]).fetchall()
    ids = [entry_id for entry_id, _, _ in rows]
    db.execute(f"DELETE FROM entries WHERE id IN ({', '.join('?' * len(ids))})", ids)
    batch.errors.add(db, {number: lines.not_run(custom_id, number, ending) for _, number, custom_id in rows})
    update_object(db, object_id, batch)
    return bool(rows)


def finish(db: Db, object_id: int, ending: Status, problem: Json | None = None) -> None:
    """End a batch, and show those of its two files that have a line."""
    stored = load(db, object_id)
    batch = stored.data
    batch.problem = problem
    if ending == "completed" and batch.status != "cancelling":
        batch.move_to("finalizing")
    batch.move_to("cancelled" if batch.status == "cancelling" else ending)
    for kind, results in ("output", batch.output), ("error", batch.errors):
        if results.num_lines:
            file = File(f"{stored.name}_{kind}.jsonl", "batch_output", results.size)
            finish_file(db, results.file, file, batch.output_lifetime)
            [results.name] = db.execute("SELECT name FROM objects WHERE id = ?", [results.file]).fetchone()
        elif batch.output.file != batch.errors.file:
            owned.delete(db, results.file)
    db.execute("DELETE FROM readers WHERE batch = ?", [object_id])
    finish_object(db, object_id, batch, int(time.time()) + RETENTION)


def as_json(stored: Stored[Batch], trouble: str | None = None) -> Json:
    """Make OpenAI's object. `trouble` is why an unfinished batch has to wait."""
    batch = stored.data
    problem = batch.problem
    if trouble and not stored.is_finished:
        problem = {"code": "batch_paused", "message": f"the batch waits, and will go on: {trouble}"}
    return {
        "id": stored.name,
        "object": "batch",
        "endpoint": batch.endpoint,
        **batch.echoed,
        "status": batch.status,
        "errors": problem and {"object": "list", "data": [problem]},
        "output_file_id": batch.output.name,
        "error_file_id": batch.errors.name,
        "expires_at": batch.deadline,
        **{f"{stage}_at": batch.times.get(stage) for stage in ("created", *STAGES)},
        "request_counts": {
            "total": batch.num_lines,
            "completed": batch.output.num_lines,
            "failed": batch.errors.num_lines,
        },
        "usage": batch.usage and batch.usage.as_json(),
    }
