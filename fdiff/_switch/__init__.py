"""Where an integrand or a rate jumps, kinks or changes too fast to be sampled, from its code."""
