"""OpenAI's Responses protocol, with the store of its responses."""
