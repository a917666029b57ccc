"""Empirical checks of the guarantee. An audit can expose a violation; it never proves privacy."""
