"""Floor 4: progress and plans as text."""
