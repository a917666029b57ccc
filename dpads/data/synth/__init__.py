"""Generators of synthetic data in the formats that dpads reads."""
