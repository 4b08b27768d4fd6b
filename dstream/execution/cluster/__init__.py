"""Running graphs on `dask.distributed`. That is slow to load, so only `executor` and what it alone needs import it."""
