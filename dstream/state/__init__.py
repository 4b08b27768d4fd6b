"""The state store: a log-structured merge tree (LSM) of immutable, hash-sorted runs, listed in manifests."""
