"""Read rows of test data from files, audit exports and recordings."""
