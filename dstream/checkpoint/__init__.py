"""Floor 1: the log of epochs, plans and commits."""
