"""Keeps each replica's engine alive."""
