"""The public classes and functions, for the reference and for the test of their docstrings."""

import importlib
import sys

MODULES = ("dstream", "dstream.ml", "dstream.testing")
# A user is handed these by a method, and has no need to import them.
RETURNED = ("GroupedStream", "MemoryView", "LookupTable", "KeyState")
# A user never calls these classes, so their constructors are no part of the API.
MADE_BY_DSTREAM = (*RETURNED, "TableStream", "DStream", "RDD", "Accumulator", "Broadcast", "Progress", "FittedModel")


def public_api():
    """Each public object by its import path."""
    modules = [importlib.import_module(name) for name in MODULES]
    found = {f"{module.__name__}.{name}": getattr(module, name) for module in modules for name in module.__all__}
    loaded = [module for name, module in sys.modules.items() if name.startswith("dstream.")]
    for name in RETURNED:
        (returned,) = {vars(module)[name] for module in loaded if name in vars(module)}
        if returned not in found.values():
            found[f"{returned.__module__}.{name}"] = returned
    return found
