"""From a primitive whose shapes are final to a custom call, or to XLA's own operations."""
