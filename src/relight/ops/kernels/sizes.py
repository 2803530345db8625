"""The arithmetic of launches. Triton's own functions of these names take microseconds on the host."""


def cdiv(count: int, size: int) -> int:
    """Return how many parts of `size` it takes to cover `count`."""
    return -(-count // size)


def next_power_of_2(count: int) -> int:
    """Return the least power of two that is at least `count`, which must be positive."""
    return 1 << (count - 1).bit_length()
