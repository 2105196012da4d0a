"""What lives on disk: the file formats, atomic writes, the ledger and the steps of a request."""
