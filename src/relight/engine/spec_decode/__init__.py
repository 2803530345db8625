"""Speculative decoding, as the scheduler sees it: who drafts, how many tokens, and which of them are kept."""
