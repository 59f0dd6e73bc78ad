"""Contracts, distributions, the decode loop and results. Nothing here does I/O."""
