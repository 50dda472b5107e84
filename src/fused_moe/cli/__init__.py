"""The `fused-moe` command, with a module for each subcommand."""
