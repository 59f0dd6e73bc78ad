"""Searches, which fork a generation and choose among its branches."""
