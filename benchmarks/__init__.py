"""Timings and studies. Run each as `python -m benchmarks.NAME` from the checkout."""
