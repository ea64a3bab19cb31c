"""The public operations, and the primitive that they share."""
