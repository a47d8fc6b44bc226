"""The code that runs inside the user's training: the standard library only, and valid on Python 3.8.

Each launch gets a copy of this package under the name `ckpt_hook`, with `bootstrap.py` beside it as
`sitecustomize.py`. Imports here are therefore relative, and a framework is touched only once the script imports it.
"""
