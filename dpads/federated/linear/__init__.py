"""The linear ad model in federated rounds: its cells, what a device sends, the server's step."""
