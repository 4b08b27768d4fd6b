"""To be deleted with the rest of this package."""

from dstream.api.lookup_table import LookupTable

__all__ = ["LookupTable"]
