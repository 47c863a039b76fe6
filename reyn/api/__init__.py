"""The Python API, and the host behind it that owns the log."""
