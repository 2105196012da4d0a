"""Comparing budgets before a fit: what each would cost in accuracy, storage and requests."""
