"""`python -m bulkgen`, for where the command is not on the PATH."""

from bulkgen.cli.main import main

main()
