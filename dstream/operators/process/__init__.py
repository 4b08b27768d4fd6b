"""`groupBy(...).process(...)`: keyed state and timers, as in `KeyedProcessFunction` and `transformWithState`."""
