"""Many runs over a grid of settings, their composed cost, and their report."""
