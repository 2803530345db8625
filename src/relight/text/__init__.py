"""Text in and out: the tokenizer, chat templates, incremental decoding and stop strings.

Every chat-like protocol becomes one `ChatRequest`. The server's `Toolbox` gives each kind of tool the form of a plain
function, and turns the model's calls back.

- A template is judged by what it renders. `TemplateTraits` renders sample conversations to learn its format, its
  markers of reasoning and what it drops or refuses. `template/fitting.py` then rewrites a conversation just enough that
  every part of it reaches the prompt. `template/harmony.py` writes most of gpt-oss's prompt itself, and is judged and
  fitted like any template.
- A `ReplyFormat` reads a reply, writes calls and gives their grammar. Its reader is a generator that waits for more
  text, so one piece of code parses a stream and a whole reply. That reader also recognises a template's format.
  `ReplyRules` derives the parser and the grammar of one reply from the same facts.
- A thinking budget is part of the record. The engine's `ReasoningTracker` computes the forced token from the tokens so
  far, so drafts, preemption and crashes need no care. It is applied after the grammar's mask, and yields to it.
"""
