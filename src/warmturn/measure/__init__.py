"""Sending a workload and writing down what happened. Private."""
