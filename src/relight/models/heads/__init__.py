"""Draft heads: small networks that draft tokens from a model's hidden states. Each kind has a file."""
