"""One file for each family, with what is its own: how it reads its config, and what its layers are made of."""
