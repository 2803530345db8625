"""How long a step takes: fitted to a profile, and carried over to other models and to several GPUs.

Ranks divide a step's work, but not the host's time to launch it, and add ring all-reduces. A decode instance pulls one
sequence at a time, at the link's speed or at that of a copy within one GPU, whichever is less. With a server on several
nodes, every pull is taken to cross the network.
"""
