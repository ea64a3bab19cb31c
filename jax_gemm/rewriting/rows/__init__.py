"""Finds the moves of rows around ragged products, as a mixture of experts makes them."""
