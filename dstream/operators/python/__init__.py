"""Steps over Python rows."""
