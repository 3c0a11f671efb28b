"""Random draws in routines, from the very generators that NumPy uses."""
