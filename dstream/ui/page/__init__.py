"""The read-only web page of running jobs, with its JSON, metrics and health check. It needs the extra `ui`."""
