"""The physical plan: the five node kinds, their stable names, and the source, sink and operator contracts."""
