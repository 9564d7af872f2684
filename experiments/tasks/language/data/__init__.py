"""From a user's files to rows of tokens.

`sources` finds the files, `files` reads them, `records`, `messages` and `marks` say what a record means, `examples`
makes tokens of it, `store` keeps those on disk, and `corpus` and `packing` cut them into rows.
`dataset` joins these steps.
"""
