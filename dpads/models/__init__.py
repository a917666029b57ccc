"""Towers, and the Keras models made of them. Knows nothing of privacy."""
