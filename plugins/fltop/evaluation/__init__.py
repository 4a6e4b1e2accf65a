"""Word and character error rates, and bootstrap confidence intervals for them."""
