"""Arrays and programs outside any backend: snapshots and files."""
