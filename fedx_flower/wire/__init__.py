"""How it travels: the frame format, and keeping both ends in step."""
