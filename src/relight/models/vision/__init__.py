"""Vision towers, each with its projector and with what the front has to know of its processor."""
