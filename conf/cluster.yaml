# A job on a cluster, with its checkpoint on S3: pip install 'dask-dstream[s3]' on the driver and every worker.
# Credentials come from the usual AWS variables and files, and never from here.
dstream:
  scheduler: tcp://scheduler.example.com:8786

  # Every worker must be able to read and write it.
  checkpoint: s3://example-bucket/checkpoints/orders

  # Keep a day of batches to look back into.
  retain: 1 day

  # Wait longer for storage or the cluster before stopping.
  outage-timeout: 1h
