"""`pyspark.mllib`: its vectors and streaming models, which are the modules of `dstream.ml`."""

import sys

from dstream.ml import classification, clustering, linalg, regression

__all__ = ["classification", "clustering", "linalg", "regression"]

sys.modules.update({f"{__name__}.{name}": globals()[name] for name in __all__})
