"""Parsing: records of CSV and JSON, and the numbers, times and nested values in them."""
