"""Load the chips that the settings select, as a `Split`."""
