"""Schemas, readers, encoding and generators. Needs no TensorFlow."""
