"""The readers of `list_declarations.py` that need a file of their own."""
