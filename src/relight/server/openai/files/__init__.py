"""OpenAI's Files API, for the input and the output of batches."""
