"""Evidence of what was forgotten and what it cost."""
