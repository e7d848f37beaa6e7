"""Screens rule out training rows cheaply, so that few need an exact distance."""
