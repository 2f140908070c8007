"""All that a function can reach and change, such as its module, its closure and its globals.

`kinds` says how one object is read and copied. A `snapshot` is what all of them held at one time,
and a `replica` is a working copy that is built from a snapshot.
"""
