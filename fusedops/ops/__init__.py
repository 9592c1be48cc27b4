"""The ops. Private: their public names are in `fusedops`."""
