"""The general form of each operation that ``F`` and the importers share, as a formula over ``ops``.

A form checks no argument. Its caller has checked them in its own terms, and has translated them: axes count from the
front, and operands have one dtype.
"""
