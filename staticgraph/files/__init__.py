"""Plumbing for files: safe replacement, the cache on disk, arrays behind a header, and text for people."""
