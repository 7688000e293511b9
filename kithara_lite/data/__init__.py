"""From files to batches, in NumPy and without JAX.

`readers` give rows. `shapes` tells what a row holds from its columns, and `chat` renders a conversation. The
`encoder` tokenises that into an `Example`, which the `store` caches. A `Dataset` selects from the store, and
`batches` packs its examples into the arrays of each step.
"""
