"""Showing things in a Jupyter kernel. Nothing here imports IPython, and outside a kernel nothing here acts."""
