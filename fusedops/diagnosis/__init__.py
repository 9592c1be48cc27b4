"""What `fusedops doctor` finds out about a machine, and `fusedops scan` about a checkout. Private."""
