"""Measuring a server: `probe` and `calibrate`. Private."""
