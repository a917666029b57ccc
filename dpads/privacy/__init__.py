"""Budgets, accountants, samplers, noise and the statement. Knows no model and no file format."""
