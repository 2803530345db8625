"""OpenAI's Batch API. `relight run-batch` runs the same batches."""
