"""One file per operator: its arguments, its geometry and its definition."""
