"""The machine: its cores, memory and GPUs, and the compilers that use them."""
