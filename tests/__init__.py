"""The tests, in a folder for each subject. Their helpers are in `support`."""
