"""What a table's columns mean, and how their cells become numbers."""
