# Every setting, at its default. Pass a copy to `dstream run --conf FILE`, or put it where Dask looks for
# configuration (~/.config/dask/). In the environment, dstream.max-batch-size is DASK_DSTREAM__MAX_BATCH_SIZE.
# Command-line flags override the script, which overrides these.
dstream:
  # Where the job keeps its log and state: a path or an fsspec URL. Without one, a temporary folder.
  checkpoint: null

  # The address of a Dask scheduler. Without one, the active Dask client, or else threads.
  scheduler: null

  # A fixed number of partitions. Without one, it follows each batch's size, up to the number of threads.
  partitions: null

  # How much history the checkpoint keeps: a count of batches, or a duration of batch time such as "2 days".
  retain: 100

  # How many more times a batch is tried before the job stops, when it fails for another reason than an outage.
  retries: 2

  # How long a job waits for storage, the cluster or another outside system that is away, before it stops.
  outage-timeout: 10m

  # How long a driver may give no sign of life before a standby takes over.
  takeover-after: 30s

  # The most input that the first batch takes, shared among its sources; after start(), at most 1MB. Later
  # batches grow or shrink with the job's measured speed, up to max-batch-size.
  first-batch-size: 32MB
  max-batch-size: 512MB

  # The input that is worth a task of its own.
  task-size: 4MB

  # How much of the checkpoint's state each process keeps memory-mapped. For a checkpoint on an object store
  # this is space in the temporary folder, not memory.
  state-cache-size: 8GB

  # State files up to this size are merged within a batch, and larger ones in the background.
  inline-merge-size: 4MB
