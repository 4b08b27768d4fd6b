"""A job as a progress line, notebook cards and a web page."""
