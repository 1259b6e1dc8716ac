"""The package's one exception and its one warning."""


class Error(Exception):
    """The base of every error that this package raises on purpose."""


class RangeWarning(UserWarning):
    """A value does not fit its dtype, or may not."""
