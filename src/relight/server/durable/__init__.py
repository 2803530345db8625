"""What batches and background responses share: the state folder, and the one path by which their requests run."""
