"""The torch-unlearn command."""
