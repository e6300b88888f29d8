"""Plain NumPy versions: the last entry of each implementation list, and the oracle of the tests."""
