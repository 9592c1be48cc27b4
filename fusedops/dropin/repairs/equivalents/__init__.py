"""What removed.txt maps to, where a library has no name for it. A file is imported when a program uses its row."""
