"""`relight bench serve`: load on any OpenAI-compatible server. `run.measure` and `run.sweep` are the way in."""
