"""The `depthfuse` command, which parses its arguments, calls the API and prints the result."""
