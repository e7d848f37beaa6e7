"""Evaluations that repeat on a cron expression."""
