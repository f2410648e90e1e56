"""The release, for the files that name their producer."""

VERSION = "0.1.0"
