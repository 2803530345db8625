"""The OpenAI protocols: completions, chat, responses and the list of models."""
