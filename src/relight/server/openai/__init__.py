"""The OpenAI protocols: completions, chat and the list of models."""
