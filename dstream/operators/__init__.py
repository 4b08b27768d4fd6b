"""Floor 3: what steps do to rows, a file per operator."""
