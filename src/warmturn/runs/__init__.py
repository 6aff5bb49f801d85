"""Whole jobs, from launch to report. Private."""
