"""Ids, fixed point, the ridge oracle, the samplers and the classifier, on torch and NumPy alone."""
