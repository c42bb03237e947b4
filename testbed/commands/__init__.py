"""The subcommands. Each imports what it needs when it runs, so all of them start fast."""
