"""From dataset rows to features: reading, identity, encoders and embedding."""
