"""Processes, threads and the resources that they may use."""
