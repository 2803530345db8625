"""The caller's side: it validates, holds every record, turns tokens into text, and never touches the device.

Its work is spread over these threads:

- The caller's thread, or a worker of the server's, checks and tokenizes. Prompts with pictures have threads of their
  own, and those that download have others. An exception fails that call.
- Each replica's supervisor watches the children, relays what they print, and appends reported ids to samples under the
  dispatcher's lock. An exception fails the request that it belongs to; any other replaces the engine, or is retried.
- The output thread reads each sample through a cursor, outside that lock, and makes text, logprobs, beam steps and
  traces. It works whether or not anybody reads, so a stop string frees its sequence promptly. Calls take turns there.
  An exception fails that request.
- A journal's thread alone uses its file. An exception fails that operation, and an error of the file fails its group.
- The server's event loop parses bodies, splits off reasoning and tool calls, and encodes replies a piece at a time.

If a thread is beyond repair, every request fails with the cause, and a server exits with status 1.
"""
