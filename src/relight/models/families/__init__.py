"""One file for each family, with what is its own. Most are Llama with a few parts exchanged."""
