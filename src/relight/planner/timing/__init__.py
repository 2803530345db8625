"""How long a step takes: fitted to a profile, and carried over to other models and to several GPUs."""
