"""From a user's options and data to a job in the store."""
