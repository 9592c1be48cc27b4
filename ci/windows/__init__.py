"""Makes Windows wheels on Linux, and runs them under Wine."""
