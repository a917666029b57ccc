"""Labels that arrive only as noisy totals: their plan, their files, and the fit to them."""
