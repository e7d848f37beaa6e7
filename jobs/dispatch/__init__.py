"""Getting a job's steps to the fleet through Redis, and waiting for them."""
