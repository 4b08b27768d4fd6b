"""The public stream classes, which build plans and graphs."""
