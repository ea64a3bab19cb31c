"""Finds the products that are only reduced, so that a kernel need never store them."""
