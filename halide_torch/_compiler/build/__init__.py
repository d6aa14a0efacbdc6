"""Child processes, the cache, linking, the extension and wheels."""
