"""The Python half of apex, for a program that has no apex. apex_finder.py maps apex's module names to these files."""
