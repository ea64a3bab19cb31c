"""Finds chains of small products over one batch, which one launch can take."""
