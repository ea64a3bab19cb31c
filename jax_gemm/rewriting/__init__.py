"""The edits that `accelerate` makes to a traced function."""
