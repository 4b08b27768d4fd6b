"""The log of epochs, plans and commits."""
