"""The `maxmargin` command: parse, call the library, print."""
