"""The web page: its files, and the data that it shows."""
