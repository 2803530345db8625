"""Text in and out: the tokenizer, chat templates, incremental decoding and stop strings."""
