"""The five node kinds, their stable names, and the source, sink and operator contracts."""
