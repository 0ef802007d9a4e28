"""The `onward` command. One file per command: parse, call, print."""
