"""What `fusedops doctor` finds out, and what it makes of it. Private."""
