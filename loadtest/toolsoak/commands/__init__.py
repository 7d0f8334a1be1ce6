"""What each command does. The command line that reaches them is `toolsoak.cli`."""
