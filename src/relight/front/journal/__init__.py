"""The journal: work that the user asked to be kept, in SQLite, so that it outlives the front.

One mechanism serves batches, background responses, `run-batch` and scripts. Each is an *object* with an *entry* for
each request, whose records and tokens are its *trail*. `schema` has the tables, and `server/durable` runs the entries.

- A resumed request is a replay. It is translated and tokenized again, and `Trail.attach` puts back its prompt ids, seed
  and tokens before it is submitted. So text, stop strings, logprobs and parsers store nothing. A beam search saves its
  steps' samples, and takes those steps again without an engine. Of an image, only the start and the hash are kept, and
  its picture is loaded again.
- No step waits for the disk. `Sample.advance` appends to a queue, and the journal's thread writes a sample's tokens
  once a second, and at once when it ends.
- A result replaces its entry in one transaction, so each line has exactly one. It becomes a part of the output file,
  which is never copied.
- An event is committed with the tokens that it shows, and is read back from the journal to be sent. Each group of
  events says how the reply was cut into outputs, and ids are derived, so a new writer reaches the old one's state.
- Trouble takes the path of a restart. On a full disk, or with no engine, a batch's task ends, and `Tasks` starts it
  again from the journal.
- A batch's lines have `BATCH_PRIORITY`. Aging passes them over, waiting requests preempt as many as they need at once,
  and their prompts stay out of a step that computes another's. So no request waits for a prefix that a line has yet to
  compute. A `Window` keeps all but two steps' worth of them on disk.
"""
