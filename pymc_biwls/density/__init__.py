"""From coordinates to the log density and its gradient."""
