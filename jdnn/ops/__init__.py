"""One file per public operator: its arguments, and its definition as mathematics."""
