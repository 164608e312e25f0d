"""Which pixels an operator reads, and with what weights. All routes share these rules."""
