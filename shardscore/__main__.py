"""`python -m shardscore`."""

from shardscore.cli import main

main()
