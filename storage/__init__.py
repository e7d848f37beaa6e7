"""The store, the formats kept in it, and the readers of users' data."""
