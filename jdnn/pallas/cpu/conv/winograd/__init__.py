"""The "winograd" schedule: fewer products, through transforms of small tiles."""
