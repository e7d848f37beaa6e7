"""What a finished job shows to people."""
