"""What executes steps: the models, and the processes that run them."""
