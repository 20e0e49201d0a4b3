"""One module for each subcommand. Each parses flags, calls one function and prints."""
