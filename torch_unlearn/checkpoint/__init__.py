"""Forgetting from, verifying and exporting a checkpoint file."""
