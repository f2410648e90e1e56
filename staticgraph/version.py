"""The release, for the files that name their producer."""

VERSION = "0.2.0"
