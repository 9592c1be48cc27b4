"""Builds other people's extensions into wheels: discover, cure, compile, check, pack. Private."""
