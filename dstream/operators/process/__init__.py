"""`groupBy(...).process(...)`: a user's processor with keyed state and timers."""
