"""The public operations, and their primitives."""
