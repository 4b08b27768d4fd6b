"""Keyed state as manifests of immutable, hash-sorted runs."""
