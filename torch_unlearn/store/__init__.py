"""What lies on disk: the ledger, the index of files, and the formats. Only what needs tensors imports torch."""
