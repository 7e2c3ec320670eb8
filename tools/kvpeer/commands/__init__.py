"""A module for each subcommand. Heavy imports wait until it runs, so that --help is quick."""
