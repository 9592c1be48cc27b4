"""Finds or fetches what building needs. Private, and limited to the standard library of Python 3.7."""
