"""Read-only views of a checkpoint."""
