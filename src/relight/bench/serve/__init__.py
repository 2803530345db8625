"""`relight bench serve`: load on any OpenAI-compatible server. `run.measure` and `run.sweep` are the way in.

No rate of a sweep profits from an earlier one. Random prompts keep their lengths and get new tokens, a file gives each
rate its next entries, and each rate has a new `cache_salt`, under which its own requests can still share a prefix.
"""
