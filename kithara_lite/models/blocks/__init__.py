"""The parts that models are made of, as Keras layers. See base.py for what a block declares."""
