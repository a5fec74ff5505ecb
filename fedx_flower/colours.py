"""The names by which a band is known to be red, green or blue."""

COLOURS = (("red", "r", "b04"), ("green", "g", "b03"), ("blue", "b", "b02"))
