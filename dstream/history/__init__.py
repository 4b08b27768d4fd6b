"""Floor 4: read-only views of a checkpoint."""
