"""`StreamingContext.getOrCreate`: a job's graph, saved so that its set-up function need not run again."""
