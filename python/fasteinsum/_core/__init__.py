"""What every other package builds on: the parser, the record of a call, and descriptions of plans."""
