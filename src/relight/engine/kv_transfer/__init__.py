"""Moves KV from a prefill engine's ranks to a decode engine's, whatever their parallel sizes."""
