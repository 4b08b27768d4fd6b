"""What steps do to rows, with a folder for each family of operators."""
