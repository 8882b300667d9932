"""Files, flags and the machine: what nobody needs to read to understand a method.

`common.py` and the tools import this package. It imports neither them nor a script.
"""
