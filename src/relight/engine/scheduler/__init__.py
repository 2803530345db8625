"""What each step computes, and where its KV lies. Nothing here imports torch."""
