"""Floor 2: the five node kinds, their stable names, and the source, sink and operator contracts."""
