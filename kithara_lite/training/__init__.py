"""The train state, objectives, the jitted step, the loop and checkpoints."""
