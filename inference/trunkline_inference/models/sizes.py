"""Sizes for people, in the decimal units that the hub shows."""

GB = 1000**3


def format_size(num_bytes: int) -> str:
    return f"{num_bytes / GB:.1f} GB" if num_bytes >= GB else f"{num_bytes / 1000**2:.0f} MB"
