"""The benchmark behind `fusedops bench`. Private."""
