"""Floor 0: values and plumbing that every other package may use."""
