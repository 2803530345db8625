"""The front of a pooling model: from texts to records, and from the vectors of engines to results."""
