"""What lies on disk beside the ledger: the formats, durable writes and the search. Only tensors need torch."""
