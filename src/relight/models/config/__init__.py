"""Turns a checkpoint's config into the description of its layers. The front runs this, before any weight is fetched."""
