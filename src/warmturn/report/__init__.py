"""Results as terminal tables, an HTML page and CSV. Private.

Each kind of result has a module that makes a `section` of it, and `terminal` and `page` show any section.
"""
