"""Scoring a shard, and reducing the shards' results to the job's outputs."""
