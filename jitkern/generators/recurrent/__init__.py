"""Recurrent layers: the cells' arithmetic, a step as stages, and the kernel that runs stages over time."""
