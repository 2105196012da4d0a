"""The ledger: all SQL, the one test for "erased", and the migrations. It needs no torch."""
