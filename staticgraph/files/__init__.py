"""Plumbing for files: safe replacement, the cache on disk, and arrays behind a header."""
