"""Output to folders: staging, file formats, and the folders of `partitionBy`."""
