"""From options to an engine that is ready: device, weights, memory plan and warm-up."""
