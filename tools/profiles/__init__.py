"""Experiments as data. A file whose name starts with _ is a part of the others."""
