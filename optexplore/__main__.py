"""`python -m optexplore`, which is how `torchrun` starts the command."""

from .cli.main import main

main()
