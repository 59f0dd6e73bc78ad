"""What a caller asks for, checked before it costs anything: options, the prompt, and tools."""
