"""Backends: each gives the decode loop a cursor, and knows nothing of strategies."""
