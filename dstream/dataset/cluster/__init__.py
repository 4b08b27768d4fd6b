"""Running graphs on `dask.distributed`. Imported only when a cluster is used, since that library is slow to load."""
