"""The only code that knows qh3, whose private parts it uses. An upgrade of qh3 is a port of this package."""
