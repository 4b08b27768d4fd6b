"""`groupBy().agg()`: what each aggregate saves, and an operator for each kind of window."""
