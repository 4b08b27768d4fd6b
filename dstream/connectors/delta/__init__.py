"""Delta Lake: the sink behind `toDelta`, its types, and where its table is."""
