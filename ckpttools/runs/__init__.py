"""A training's saves: finding them, telling which framework wrote them, and opening the model in one."""
