"""The options of the API and the command line, each declared once."""
