"""Runs a step on the device, on every rank."""
