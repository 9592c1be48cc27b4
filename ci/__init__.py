"""Building, auditing, testing and releasing. Needs Python 3.11, and sets up everything else itself."""
