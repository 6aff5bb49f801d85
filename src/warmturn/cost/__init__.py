"""Seconds from tokens: model shapes, hardware profiles and step times. Private."""
