"""Rules, which decide one step at a time."""
