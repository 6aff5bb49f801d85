"""The ways in which planned copies are carried out."""
