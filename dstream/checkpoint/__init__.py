"""The checkpoint's write-ahead log: epochs (fencing tokens), plans (the offset log) and commits (the commit log)."""
