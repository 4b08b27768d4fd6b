"""Floor 1: keyed state as manifests of immutable, hash-sorted runs."""
