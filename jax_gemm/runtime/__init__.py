"""From a plan to a running custom call."""
