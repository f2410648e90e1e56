"""Calls of a compiled PyTorch function: which trace and which function serve them, and on whose memory."""
